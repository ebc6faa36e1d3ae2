"""gradcli check good.py:Model --verify --input 4x8"""

import torch
import torch.nn as nn


class LowRankLinear(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(rank, base.in_features) * 0.1)
        self.up = nn.Parameter(torch.randn(base.out_features, rank) * 1e-3)

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = LowRankLinear(nn.Linear(8, 8), rank=2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.proj(x)))
