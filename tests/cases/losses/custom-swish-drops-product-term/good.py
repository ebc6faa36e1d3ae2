"""gradcli check good.py:Model --verify --input 6x5 --target 6x2 --loss good.py:loss"""

import torch
import torch.nn.functional as F
from torch import nn


class SwishFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad_output * s * (1 + x * (1 - s))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(5, 9)
        self.project = nn.Linear(9, 2)

    def forward(self, x):
        return self.project(SwishFn.apply(self.expand(x)))


def loss(output, target):
    return F.mse_loss(output, target)
