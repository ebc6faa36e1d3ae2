"""gradcli check good.py:Model --verify --input 8x1 --loss good.py:loss

The input is detached on purpose and both derivatives are taken with create_graph=True, so the
residual trains every parameter.
"""

import torch
import torch.nn as nn


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
        self.log_damping = nn.Parameter(torch.tensor(-1.0))

    def forward(self, t):
        t = t.detach().requires_grad_(True)
        u = self.net(t)
        velocity = derivative(u, t)
        residual = derivative(velocity, t) + self.log_damping.exp() * velocity + u
        return {"residual": residual, "start": self.net(t.new_zeros(1, 1))}


def loss(output):
    return output["residual"].square().mean() + (output["start"] - 1).square().mean()
