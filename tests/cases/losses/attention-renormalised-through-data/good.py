"""gradcli check good.py:Model --verify --input 5x6x4 --target 5x2 --loss good.py:loss"""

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
        weights = weights / weights.sum(1, keepdim=True)
        return self.out((weights * tokens).sum(1))


def loss(output, target):
    return F.mse_loss(output, target)
