"""gradcli check bad.py:Model --verify --input 4x8

Both low-rank factors start at zero, so each one's gradient is multiplied by the other and stays
zero for ever.
"""

import torch
import torch.nn as nn


class LowRankLinear(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.zeros(rank, base.in_features))
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T  # finds: zero-gradient proj.down proj.up


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = LowRankLinear(nn.Linear(8, 8), rank=2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.proj(x)))
