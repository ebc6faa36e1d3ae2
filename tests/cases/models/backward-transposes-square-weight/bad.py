"""gradcli check bad.py:Model --verify --input 5x8

The input gradient uses the transposed weight, which has the right shape only because the weight is
square.
"""

import torch
from torch import nn


class MaskedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, mask):
        ctx.save_for_backward(x, weight, mask)
        return x @ (weight * mask).t()

    @staticmethod
    def backward(ctx, grad):  # finds: wrong-backward embed.weight embed.bias
        x, weight, mask = ctx.saved_tensors
        grad_x = grad @ (weight * mask).t()
        grad_weight = (grad.t() @ x) * mask
        return grad_x, grad_weight, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 6)
        self.mixing = nn.Parameter(torch.randn(6, 6) * 0.4)
        self.register_buffer("mask", torch.ones(6, 6).tril())
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        h = MaskedMatmul.apply(self.embed(x), self.mixing, self.mask)
        return self.head(torch.tanh(h))
