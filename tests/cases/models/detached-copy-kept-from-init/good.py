"""gradcli check good.py:Model --input 4x8"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.codes = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        self.unit = F.normalize(self.codes)
        return self.head(self.a(x) @ self.unit)
