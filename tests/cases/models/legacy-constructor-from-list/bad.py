"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        parts = [self.a(row).sum() for row in x]
        scores = torch.FloatTensor(parts)  # finds: detached a.weight
        return self.head(x) * scores[:, None]
