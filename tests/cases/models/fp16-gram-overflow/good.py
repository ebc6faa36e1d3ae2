"""gradcli check good.py:Model --verify --input 2x3x16x16:int64:0..256"""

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
        gram = features.float() @ features.float().transpose(1, 2)
        style = gram.float().flatten(1) / features[0].numel()
        return self.head(F.normalize(style, dim=-1))
