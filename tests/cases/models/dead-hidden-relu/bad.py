"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.b = nn.Linear(8, 8)
        nn.init.constant_(self.a.bias, -50.0)

    def forward(self, x):
        h = self.a(x)
        h = torch.relu(h)  # finds: zero-gradient a.weight b.weight
        return self.head(self.b(h))
