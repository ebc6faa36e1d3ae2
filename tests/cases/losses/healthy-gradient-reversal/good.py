"""gradcli check good.py:Model --verify --input 8x6 --input 8:int64:0..2 --target 8:int64:0..3 --loss good.py:loss

The domain term reaches the features with its sign reversed and scaled, on purpose.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(6, 10), nn.Tanh())
        self.classify = nn.Linear(10, 3)
        self.domain = nn.Linear(10, 2)

    def forward(self, x, origin):
        h = self.features(x)
        return self.classify(h), F.cross_entropy(self.domain(Reverse.apply(h, 0.3)), origin)


def loss(output, target):
    logits, confusion = output
    return F.cross_entropy(logits, target) + confusion
