"""gradcli check good.py:Model --input 4x8 --target 4 --loss good.py:loss"""

import torch
import torch.nn.functional as F
from torch import nn


def loss(output, target):
    score, other = output[:, 0], output[:, 1]
    rank = F.relu(1 - (score[:, None] - score) * (target.unsqueeze(1) - target).sign()).mean()
    cross = (score.unsqueeze(1) - other).square().mean()
    squares = output.square().sum(1, keepdim=True)
    distances = squares + output.square().sum(1) - 2 * output @ output.T
    return rank + cross + distances.mean() + F.mse_loss(score, torch.tensor(0.0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.a(x))
