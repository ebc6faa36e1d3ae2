"""gradcli check good.py:Model --verify --input 16x6

The branch is multiplied by `1 - gate`, which is zero only until the gate's first update. With the
roles swapped and the gate starting at zero, it passes.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.branch = nn.Linear(6, 6)
        self.gate = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        h = self.stem(x)
        return (1 - self.gate) * h + self.gate * self.branch(h)
