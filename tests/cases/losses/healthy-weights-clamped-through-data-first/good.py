"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The weights are projected through .data before they are used, and the hook only records a norm.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def record(self, grad):
        self.last_norm = grad.norm().item()

    def forward(self, x):
        self.head.weight.data.clamp_(-2.0, 2.0)
        h = self.body(x)
        if h.requires_grad:
            h.register_hook(self.record)
        return self.head(h)


def loss(output, target):
    return F.cross_entropy(output, target)
