"""gradcli check bad.py:Model --verify --input 12x8 --target 12:int64:0..3 --loss bad.py:loss

Each sample is at distance exactly 0 from itself, and the slope of sqrt at 0 is infinite, so the
loss is finite but every gradient is NaN.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 16)
        self.project = nn.Linear(16, 4, bias=False)

    def forward(self, x):
        return self.project(torch.tanh(self.encoder(x)))


def loss(output, target):
    delta = output[:, None] - output[None]
    squared = delta.pow(2).sum(-1)
    dist = squared.sqrt()  # finds: non-finite encoder.weight encoder.bias
    same = target[:, None] == target[None]
    return torch.where(same, dist, F.relu(2.0 - dist)).mean()
