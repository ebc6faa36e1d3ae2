"""gradcli check good.py:Model --verify --input 6x9 --target 6:int64:0..3 --loss good.py:loss"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(9, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), F.normalize(features)


def spread(units):
    return torch.log(torch.exp(units @ units.T).mean())


def loss(output, target):
    logits, units = output
    return F.cross_entropy(logits, target) + 0.5 * spread(units)
