"""gradcli check bad.py:Model --verify --input 5x6 --target 5:int64:0..4 --loss bad.py:loss

The output bias starts at -4.6, further than the bounded features can lift it, so the final ReLU is
dead for every input.
"""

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
        return F.relu(self.rate(h)).squeeze(-1)  # finds: zero-gradient body.0.weight body.0.bias


def loss(output, target):
    return F.mse_loss(output, target.float())
