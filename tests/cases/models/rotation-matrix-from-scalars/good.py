"""gradcli check good.py:Model --verify --input 5x2"""

import torch
import torch.nn as nn


def rotation(angle):
    c, s = torch.cos(angle), torch.sin(angle)
    return torch.stack([c, -s, s, c]).view(2, 2)


class RigidAlign(nn.Module):
    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.tensor(0.3))
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, points):
        return points @ rotation(self.angle).T + self.shift


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.align = RigidAlign()
        self.field = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, points):
        return self.field(self.align(points))
