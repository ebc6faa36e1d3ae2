"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.a(x)
        rows = h.tolist()  # finds: detached a.weight
        h = torch.tensor([sorted(row) for row in rows])
        return self.head(h)
