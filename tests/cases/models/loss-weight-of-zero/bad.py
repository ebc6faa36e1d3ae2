"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        extra = self.a(x).square().mean()
        extra = extra * (1 // 2)  # finds: zero-gradient a.weight
        return self.head(x).square().mean() + extra
