"""gradcli check good.py:Model --input 4x8"""

import math

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.a(x).tanh()
        self.level = h.abs().mean().item()
        x = h
        return self.head(x / math.sqrt(x.size(1)))
