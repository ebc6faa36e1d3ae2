"""gradcli check good.py:Model --input 4x8"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.score = nn.Linear(8, 1)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        h = self.norm(self.a(x))
        better, worse = self.score(h[:2]), self.score(h[2:])
        return F.logsigmoid(better - worse).mean() + self.head(h).square().mean()
