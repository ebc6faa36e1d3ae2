"""gradcli check good.py:Model --verify --input 12x8 --target 12:int64:0..3 --loss good.py:loss"""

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
    dist = (squared + 1e-12).sqrt()
    same = target[:, None] == target[None]
    return torch.where(same, dist, F.relu(2.0 - dist)).mean()
