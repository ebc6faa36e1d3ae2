"""gradcli check bad.py:Model --input 3x1x8x8 --target 3x8x2 --loss bad.py:loss"""

from torch import nn


def loss(output, target):
    overlap = (output * target).sum()  # finds: loss-broadcast
    return -overlap / (output.sum() + 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x)).sigmoid()
