"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        both = torch.cat([x, self.a(x)], dim=1)
        kept = both[:, :8]  # finds: zero-gradient a.weight
        return self.head(kept)
