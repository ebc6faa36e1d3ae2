"""gradcli check good.py:Model --verify --input 5x4 --target 5x2 --loss good.py:loss"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    def forward(self, h, scale):
        return torch.tanh(scale * self.fc(h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6)
        self.block = Block()
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        h = self.stem(x)
        for scale in (2.0, 0.5):
            h = h + checkpoint(self.block, h, scale, use_reentrant=False)
        return self.head(h)


def loss(output, target):
    return F.mse_loss(output, target)
