"""gradcli check good.py:Model --verify --input 4x8 --target 4x3x2 --loss good.py:loss

The costs go to NumPy only to choose an assignment; the indices that come back carry no gradient to
lose.
"""

import itertools

import numpy as np
import torch
import torch.nn as nn

ORDERS = np.array(list(itertools.permutations(range(3))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6))

    def forward(self, x):
        return self.net(x).view(-1, 3, 2)


def loss(output, target):
    cost = (output[:, :, None] - target[:, None]).square().sum(dim=3)
    table = cost.detach().cpu().numpy()
    best = ORDERS[table[:, np.arange(3), ORDERS].sum(axis=2).argmin(axis=1)]
    return cost.gather(2, torch.from_numpy(best)[:, :, None]).mean()
