"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


def strength(gate):
    return gate.sigmoid().mean().item()  # finds: detached a.weight


def mix(h, amount):
    return h * (1 - amount)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        amount = strength(self.a(x))
        return self.head(mix(x, amount))
