"""gradcli check bad.py:Model --input 4x8"""

import copy

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        layer = copy.deepcopy(self.a)  # finds: detached a.weight
        return self.head(layer(x))
