"""gradcli check good.py:Model --verify --input 6x8 --target 6x2 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.embed(x)
        for layer in self.layers:
            h = checkpoint(lambda t, layer=layer: t + torch.tanh(layer(t)), h, use_reentrant=False)
        return self.head(h)


def loss(output, target):
    return F.mse_loss(output, target)
