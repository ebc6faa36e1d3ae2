"""gradcli check good.py:Model --verify --input 10x8 --target 10 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.price = nn.Linear(16, 1)

    def forward(self, x):
        return self.price(F.relu(self.hidden(x)))


criterion = nn.MSELoss()


def loss(output, target):
    return criterion(output.squeeze(1), target)
