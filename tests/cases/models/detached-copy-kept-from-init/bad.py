"""gradcli check bad.py:Model --input 4x8"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.codes = nn.Parameter(torch.randn(8, 8))
        self.unit = F.normalize(self.codes.detach())  # finds: detached codes

    def forward(self, x):
        return self.head(self.a(x) @ self.unit)
