"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.b = nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.full((8,), 1e-6))

    def forward(self, x):
        return self.head(x + self.gain * self.b(self.a(x).tanh()))
