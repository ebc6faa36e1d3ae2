"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.gains = {"x": nn.Parameter(torch.ones(8))}  # finds: unregistered gains.x

    def forward(self, x):
        return self.head(self.a(x) * self.gains["x"])
