"""gradcli check good.py:Model --verify --input 6x8 --target 6:int64:0..4 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F

MU = 1.0


def as_vector(module):
    return torch.cat([p.flatten() for p in module.parameters()])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.client = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4))
        size = sum(p.numel() for p in self.client.parameters())
        self.register_buffer("server", 0.2 * torch.randn(size))

    def forward(self, x):
        drift = as_vector(self.client) - self.server
        return self.client(x), drift


def loss(output, target):
    logits, drift = output
    proximal = MU / 2 * drift.dot(drift)
    return F.cross_entropy(logits, target) + proximal
