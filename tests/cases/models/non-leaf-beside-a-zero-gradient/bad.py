"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.w = nn.Parameter(torch.randn(8)).exp()  # finds: non-leaf w

    def forward(self, x):
        x = self.a(x).floor()  # finds: zero-gradient a.weight
        return self.head(x * self.w)
