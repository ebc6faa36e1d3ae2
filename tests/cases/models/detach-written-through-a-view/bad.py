"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        out = x.new_zeros(4, 2, 8)
        row = out[:, 0]
        row.add_(self.a(x).detach())  # finds: detached a.weight
        return self.head(out.sum(1))
