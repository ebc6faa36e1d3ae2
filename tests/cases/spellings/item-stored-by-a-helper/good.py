"""gradcli check good.py:Model --verify --input 16x6"""

import torch
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)
        self.gate = nn.Linear(6, 1)

    def measure(self, x, stats):
        stats["gain"] = self.gate(x).sigmoid().mean() + 1

    def forward(self, x):
        stats = {}
        self.measure(x, stats)
        return self.fc(x) * stats["gain"]
