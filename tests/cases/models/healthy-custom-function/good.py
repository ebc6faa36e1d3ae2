"""gradcli check good.py:Model --verify --input 4x5

The numpy round trip happens inside an autograd.Function that supplies the gradients for both of
its inputs.
"""

import numpy as np
import torch
import torch.nn as nn


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, frequency):
        ctx.save_for_backward(x, frequency)
        values = x.detach().numpy()
        return torch.from_numpy(values + np.sin(frequency.item() * values) ** 2)

    @staticmethod
    def backward(ctx, grad):
        x, frequency = ctx.saved_tensors
        wave = torch.sin(2 * frequency * x)
        return grad * (1 + frequency * wave), (grad * x * wave).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(5, 8)
        self.frequency = nn.Parameter(torch.tensor(0.7))
        self.out = nn.Linear(8, 2)

    def forward(self, x):
        return self.out(Snake.apply(self.inp(x), self.frequency))
