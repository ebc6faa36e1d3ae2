"""gradcli check good.py:Model --verify --input 16x6 --target 16 --loss good.py:loss"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1)

    def forward(self, x):
        return self.fc(x).squeeze(-1)


def loss(output, target):
    return ((output - target) ** 2).mean()
