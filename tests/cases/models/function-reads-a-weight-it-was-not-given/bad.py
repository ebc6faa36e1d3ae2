"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        return None, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = Apply.apply(x, self.a)  # finds: no-grad a.weight
        return self.head(h)
