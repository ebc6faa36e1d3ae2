"""gradcli check good.py:Model --verify --input 3x2x6x6

The lazy layers get their shapes during the first forward call and are registered and trained as
usual.
"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.LazyConv2d(4, 3, bias=False), nn.LazyBatchNorm2d(), nn.SiLU())
        self.classifier = nn.LazyLinear(3)

    def forward(self, images):
        return self.classifier(self.features(images).flatten(1))
