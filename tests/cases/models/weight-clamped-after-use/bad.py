"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.head(self.a(x))
        with torch.no_grad():
            self.head.weight.clamp_(-1, 1)  # finds: in-place
        return h
