"""gradcli check good.py:Model --verify --input 6x7 --target 6:int64:0..5 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))

    def forward(self, x):
        return self.net(x).softmax(dim=-1)


def loss(output, target):
    stars = output @ torch.arange(5.0)
    return F.mse_loss(stars, target.float())
