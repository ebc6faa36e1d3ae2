"""gradcli check bad.py:Model --verify --input 2x3x16x16:int64:0..256

The Gram matrix of features from raw 0-255 pixels exceeds 65504, the largest float16 value, before
it is scaled down.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.head = nn.Linear(64, 4)

    def forward(self, pixels):
        with torch.autocast("cpu", dtype=torch.float16):
            features = self.conv(pixels.float()).flatten(2)
            gram = features @ features.transpose(1, 2)  # finds: non-finite conv.weight conv.bias
        style = gram.float().flatten(1) / features[0].numel()
        return self.head(F.normalize(style, dim=-1))
