"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        out = torch.zeros(4, 8, dtype=torch.long)
        out[:] = self.a(x) * 10  # finds: non-differentiable a.weight
        return self.head(out.float())
