"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.gate = nn.Parameter(torch.zeros(1))
        self.modulate = nn.Linear(8, 8)
        self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        for parameter in (*self.modulate.parameters(), self.norm.weight, self.head.weight):
            nn.init.zeros_(parameter)

    def forward(self, x):
        x = x + self.gate.tanh() * self.a(x)
        x = x + self.modulate(x) * self.b(x)
        return self.head(x + self.norm(self.c(x)).tanh())
