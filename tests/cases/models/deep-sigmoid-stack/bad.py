"""gradcli check bad.py:Model --verify --input 8x16

Eighteen sigmoid layers without skip connections shrink the gradient by more than ten orders of
magnitude on its way to the first layers.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(18))
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        for layer in self.layers:
            x = torch.sigmoid(layer(x))  # finds: vanishing layers.0.weight layers.0.bias
        return self.head(x)
