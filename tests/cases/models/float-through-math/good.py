"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.log_t = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        t = self.log_t.exp()
        scale = 1 / (t + 1)
        return self.head(self.a(x)) * scale
