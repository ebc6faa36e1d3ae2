"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.drop = nn.Dropout(1.0)

    def forward(self, x):
        h = self.drop(self.a(x))  # finds: zero-gradient a.weight head.weight
        return self.head(h)
