"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.a(x) // 0.1  # finds: non-differentiable
        return self.head(h)


# The counts vary with the order of backward.
