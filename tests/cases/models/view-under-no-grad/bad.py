"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.table = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        with torch.no_grad():  # finds: no-grad table
            rows = self.table[:4]
        return self.head(self.a(x) + rows)
