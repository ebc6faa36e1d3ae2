"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


twice = Twice.apply


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = twice(self.a(x))
        h = h.clone().detach().requires_grad_()  # finds: detached a.weight
        return self.head(h)
