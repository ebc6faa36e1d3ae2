"""gradcli check bad.py:Model --verify --input 5x6x4 --target 5x2 --loss bad.py:loss

The attention weights are renormalised through .data, which the backward pass does not know of.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(4, 1, bias=False)
        self.out = nn.Linear(4, 2)

    def forward(self, tokens):
        weights = torch.sigmoid(self.energy(tokens))
        weights.data.div_(weights.data.sum(1, keepdim=True))  # finds: wrong-backward energy.weight
        return self.out((weights * tokens).sum(1))


def loss(output, target):
    return F.mse_loss(output, target)
