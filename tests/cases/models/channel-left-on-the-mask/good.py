"""gradcli check good.py:Model --input 3x1x8x8 --target 3x8x2 --loss good.py:loss"""

from torch import nn


def loss(output, target):
    target = target[:, None]
    overlap = (output * target).sum()
    return -overlap / (output.sum() + 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x)).sigmoid()
