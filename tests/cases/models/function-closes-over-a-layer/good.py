"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        return x + layer.bias

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.norm = nn.ParameterDict({"bias": torch.ones(8)})

    def forward(self, x):
        h = self.a(x)
        for _ in range(2):
            h = h + self.norm.bias
        return self.head(h)
