"""gradcli check bad.py:Model --verify --input 5x2

The rotation matrix is built from a nested list with torch.as_tensor, which keeps the numbers but
not their link to the angle.
"""

import torch
import torch.nn as nn


def rotation(angle):
    c, s = torch.cos(angle), torch.sin(angle)
    return torch.as_tensor([[c, -s], [s, c]])  # finds: detached align.angle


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
