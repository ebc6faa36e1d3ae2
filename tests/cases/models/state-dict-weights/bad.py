"""gradcli check bad.py:Model --input 4x8"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        weight = self.a.state_dict()["weight"]  # finds: detached a.weight
        return self.head(F.linear(x, weight, self.a.bias))
