"""gradcli check bad.py:Model --verify --input 10x4 --target 10 --loss bad.py:loss

torch.tensor(sigma) cuts the path through the density's normaliser. What is left of the gradient
only ever makes sigma larger.
"""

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
    normaliser = torch.tensor(sigma) * math.sqrt(2 * math.pi)  # finds: cut-path log_sigma
    return torch.exp(-0.5 * ((value - mean) / sigma) ** 2) / normaliser


def loss(output, target):
    mean, sigma = output
    likelihood = 0.95 * gaussian(target, mean, sigma) + 0.05 * gaussian(target, 0.0, 10.0)
    return -likelihood.log().mean()
