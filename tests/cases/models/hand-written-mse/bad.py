"""gradcli check bad.py:Model --input 4x8 --target 4 --loss bad.py:loss"""

from torch import nn


def loss(output, target):
    error = output - target  # finds: loss-broadcast
    return error.square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x))[:, :1]
