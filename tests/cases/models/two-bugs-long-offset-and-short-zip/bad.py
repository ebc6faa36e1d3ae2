"""gradcli check bad.py:Model --verify --input 4x9

The predicted position is cast to an integer index, and zip stops at the shorter tuple so the last
stage never runs.
"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Linear(9, 1)
        self.table = nn.Parameter(torch.randn(8, 5))
        self.stages = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))  # finds: unused stages.2.weight stages.2.bias
        self.gains = (1.0, 0.5)

    def forward(self, x):
        position = torch.sigmoid(self.locate(x)).squeeze(-1) * 6
        cell = position.long()  # finds: non-differentiable locate.weight locate.bias
        h = self.table[cell]
        for stage, gain in zip(self.stages, self.gains):
            h = h + gain * torch.tanh(stage(h))
        return h
