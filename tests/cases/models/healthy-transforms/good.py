"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        slopes = torch.func.vmap(torch.func.grad(lambda row: self.a(row).tanh().sum()))(x)
        return self.head(slopes)
