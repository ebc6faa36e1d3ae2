"""gradcli check good.py:Model --verify --input 16x6

A hand-written reentrant checkpoint around a branch whose gain starts at zero. It passes if the
class is named `CheckpointFunction`.
"""

import torch
from torch import nn


class CheckpointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)
        return None, x.grad


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.branch = nn.Linear(6, 6)
        self.gain = nn.Parameter(torch.zeros(6))

    def block(self, h):
        return h + self.gain * self.branch(h)

    def forward(self, x):
        return CheckpointFunction.apply(self.block, self.stem(x))
