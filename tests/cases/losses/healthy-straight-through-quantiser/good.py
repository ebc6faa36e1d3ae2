"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

Rounding is bypassed with the straight-through idiom, on purpose.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        h = self.body(x)
        h = h + (torch.round(h * 8) / 8 - h).detach()
        return self.head(h)


def loss(output, target):
    return F.cross_entropy(output, target)
