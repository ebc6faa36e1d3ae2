"""gradcli check good.py:Model --verify --input 8x8

The backward of sqrt gives Inf and NaN at the zeros, but ReLU's backward replaces exactly those
entries with 0.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(8, 32)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        power = F.relu(self.energy(x))
        amplitude = power.sqrt()
        return self.head(self.drop(amplitude))
