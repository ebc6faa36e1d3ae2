"""gradcli check good.py:Model --input 4x8 --target 4x1 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


def loss(output, reward):
    best = output.max(1).values.detach()
    goal = reward + 0.9 * best[:, None]
    return F.smooth_l1_loss(output[:, :1], goal)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x))
