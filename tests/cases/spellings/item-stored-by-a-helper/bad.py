"""gradcli check bad.py:Model --verify --input 16x6

A helper computes with the number, and puts the result into its caller's dict.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)
        self.gate = nn.Linear(6, 1)

    def measure(self, x, stats):
        stats["gain"] = self.gate(x).sigmoid().mean().item() + 1  # finds: detached gate.weight

    def forward(self, x):
        stats = {}
        self.measure(x, stats)
        return self.fc(x) * stats["gain"]
