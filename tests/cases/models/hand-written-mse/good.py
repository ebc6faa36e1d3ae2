"""gradcli check good.py:Model --input 4x8 --target 4 --loss good.py:loss"""

from torch import nn


def loss(output, target):
    error = output[:, 0] - target
    return error.square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x))[:, :1]
