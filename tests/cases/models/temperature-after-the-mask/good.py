"""gradcli check good.py:Model --input 4x8"""

import math

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.t = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        scores = (self.a(x) * self.t).masked_fill(torch.arange(8) > 5, -math.inf)
        return self.head(scores.softmax(-1))
