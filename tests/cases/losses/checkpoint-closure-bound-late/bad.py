"""gradcli check bad.py:Model --verify --input 6x8 --target 6x2 --loss bad.py:loss

The lambda looks up `layer` when backward reruns it, after the loop has ended, so every segment is
recomputed with the last layer.
"""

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
            h = checkpoint(  # finds: wrong-backward layers.0.weight layers.1.weight
                lambda t: t + torch.tanh(layer(t)), h, use_reentrant=False
            )
        return self.head(h)


def loss(output, target):
    return F.mse_loss(output, target)
