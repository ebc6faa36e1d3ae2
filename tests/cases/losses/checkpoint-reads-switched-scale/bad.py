"""gradcli check bad.py:Model --verify --input 5x4 --target 5x2 --loss bad.py:loss

The block's scale is changed between its two checkpointed calls, so the first is recomputed with
the second's scale.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.scale = 1.0

    def forward(self, h):
        return torch.tanh(self.scale * self.fc(h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6)
        self.block = Block()
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        h = self.stem(x)
        for scale in (2.0, 0.5):
            self.block.scale = scale
            h = h + checkpoint(self.block, h, use_reentrant=False)  # finds: wrong-backward block.fc.weight
        return self.head(h)


def loss(output, target):
    return F.mse_loss(output, target)
