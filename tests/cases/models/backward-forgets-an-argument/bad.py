"""gradcli check bad.py:Model --input 4x8 --verify"""

import torch
from torch import nn


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):  # finds: wrong-backward gain
        x, gain = ctx.saved_tensors
        return grad * gain, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.gain = nn.Parameter(torch.rand(8) + 1)

    def forward(self, x):
        return self.head(Scale.apply(self.a(x), self.gain))
