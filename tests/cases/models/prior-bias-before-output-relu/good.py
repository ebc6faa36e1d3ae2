"""gradcli check good.py:Model --verify --input 5x6 --target 5:int64:0..4 --loss good.py:loss"""

import math

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.rate = nn.Linear(8, 1)
        nn.init.constant_(self.rate.bias, math.log(0.01))

    def forward(self, x):
        h = self.body(x)
        return F.softplus(self.rate(h)).squeeze(-1)


def loss(output, target):
    return F.mse_loss(output, target.float())
