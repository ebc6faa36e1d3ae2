"""gradcli check bad.py:Model --verify --input 6x5 --target 6x2 --loss bad.py:loss

The memory-saving Swish leaves out the second term of the product rule.
"""

import torch
import torch.nn.functional as F
from torch import nn


class SwishFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad_output):  # finds: wrong-backward
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad_output * s


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(5, 9)
        self.project = nn.Linear(9, 2)

    def forward(self, x):
        return self.project(SwishFn.apply(self.expand(x)))


def loss(output, target):
    return F.mse_loss(output, target)
