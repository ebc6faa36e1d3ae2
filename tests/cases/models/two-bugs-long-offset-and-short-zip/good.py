"""gradcli check good.py:Model --verify --input 4x9"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Linear(9, 1)
        self.table = nn.Parameter(torch.randn(8, 5))
        self.stages = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.gains = (1.0, 0.5, 0.25)

    def forward(self, x):
        position = torch.sigmoid(self.locate(x)).squeeze(-1) * 6
        cell = position.long()
        h = torch.lerp(self.table[cell], self.table[cell + 1], (position - cell)[:, None])
        for stage, gain in zip(self.stages, self.gains):
            h = h + gain * torch.tanh(stage(h))
        return h
