"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.points = torch.rand(4, 8, requires_grad=True)
        self.teacher = [nn.Linear(8, 2)]

    def forward(self, x):
        (slope,) = torch.autograd.grad(self.a(self.points).tanh().sum(), self.points, create_graph=True)
        self.last = self.head(slope + x)
        with torch.no_grad():
            goal = self.teacher[0](x)
        return self.last - goal
