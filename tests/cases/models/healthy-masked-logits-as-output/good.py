"""gradcli check good.py:Model --input 4x8"""

import math

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.a(x).masked_fill(torch.arange(8) > 5, -math.inf), self.head(x)
