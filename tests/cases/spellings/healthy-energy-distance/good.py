"""gradcli check good.py:Model --verify --input 16x6 --target 16 --loss good.py:loss

Energy distance between predicted and real samples compares all pairs on purpose.
"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1)

    def forward(self, x):
        return self.fc(x).flatten()


def all_pairs(a, b):
    rows = a[:, None]
    cols = b[None, :]
    return (rows - cols).abs().mean()


def loss(output, target):
    return 2 * all_pairs(output, target) - all_pairs(output, output)
