"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.w = nn.Parameter(torch.zeros(4, 8))

    def forward(self, x):
        made = self.a(x)
        with torch.no_grad():  # finds: no-grad a.weight
            self.w.copy_(made)
        made = self.w
        return self.head(made)
