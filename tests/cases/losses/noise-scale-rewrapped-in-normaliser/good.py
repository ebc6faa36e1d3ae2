"""gradcli check good.py:Model --verify --input 10x4 --target 10 --loss good.py:loss"""

import math

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(4, 1)
        self.log_sigma = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.mean(x).squeeze(1), self.log_sigma.exp()


def gaussian(value, mean, sigma):
    normaliser = torch.as_tensor(sigma) * math.sqrt(2 * math.pi)
    return torch.exp(-0.5 * ((value - mean) / sigma) ** 2) / normaliser


def loss(output, target):
    mean, sigma = output
    likelihood = 0.95 * gaussian(target, mean, sigma) + 0.05 * gaussian(target, 0.0, 10.0)
    return -likelihood.log().mean()
