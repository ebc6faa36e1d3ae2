"""gradcli check good.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.experts = nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, x):
        scores = self.a(x).mean(0)[:1]
        h = self.experts[0](x) * scores
        return self.head(h)
