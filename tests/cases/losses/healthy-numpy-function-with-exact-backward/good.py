"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The forward goes through NumPy inside a Function whose backward is exact.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Asinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.arcsinh(x.detach().cpu().numpy()))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * torch.rsqrt(1 + x * x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        h = self.body(x)
        return self.head(h + Asinh.apply(3 * h))


def loss(output, target):
    return F.cross_entropy(output, target)
