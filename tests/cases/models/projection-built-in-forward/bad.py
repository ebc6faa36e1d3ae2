"""gradcli check bad.py:Model --verify --input 2x1x6x6

The last layer is created anew in every forward call, after the optimizer has collected the
parameters.
"""

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3)
        self.classes = 4

    def forward(self, images):
        x = F.avg_pool2d(F.elu(self.conv(images)), 2).flatten(1)
        self.fc = nn.Linear(x.size(1), self.classes)  # finds: unregistered fc.weight fc.bias
        return self.fc(x)
