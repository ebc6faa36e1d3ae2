"""gradcli check bad.py:Model --verify --input 8x64

Weights drawn with standard deviation 1 multiply the signal by about six per layer, so the weight
gradients exceed 1e10.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(18))
        self.head = nn.Linear(64, 2)
        for layer in self.layers:
            nn.init.normal_(layer.weight)

    def forward(self, x):
        for layer in self.layers:
            x = F.relu(layer(x))  # finds: exploding layers.0.weight layers.1.weight
        return self.head(x)
