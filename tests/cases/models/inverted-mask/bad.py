"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.register_buffer("keep", torch.zeros(8))

    def forward(self, x):
        h = self.a(x) * self.keep  # finds: zero-gradient a.weight
        return self.head(x + h)
