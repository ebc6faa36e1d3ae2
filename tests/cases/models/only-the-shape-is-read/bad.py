"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.start = nn.Parameter(torch.randn(4, 8))  # finds: unused start

    def forward(self, x):
        h = torch.zeros_like(self.start).type_as(self.start)
        return self.head(self.a(x) + h)
