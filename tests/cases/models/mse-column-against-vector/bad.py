"""gradcli check bad.py:Model --verify --input 10x8 --target 10 --loss bad.py:loss

A 10x1 prediction against a target of 10 broadcasts to 10x10, so every prediction is compared with
every target.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.price = nn.Linear(16, 1)

    def forward(self, x):
        return self.price(F.relu(self.hidden(x)))


criterion = nn.MSELoss()


def loss(output, target):
    return criterion(output, target)  # finds: loss-broadcast
