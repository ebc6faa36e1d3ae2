"""gradcli check good.py:Model --verify --input 8x16"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(18))
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.sigmoid(layer(x)) - 0.5
        return self.head(x)
