"""gradcli check bad.py:Model --input 4x8 --verify"""

import torch
from torch import nn


class Cos(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.float().cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):  # finds: wrong-backward a.weight
        return grad * ctx.saved_tensors[0].sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(Cos.apply(self.a(x)))
