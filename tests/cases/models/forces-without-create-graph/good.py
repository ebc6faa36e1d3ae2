"""gradcli check good.py:Model --verify --input 5x3 --target 5x3 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 1, bias=False))
        self.log_mass = nn.Parameter(torch.zeros(1))

    def forward(self, positions):
        positions = positions.detach().requires_grad_(True)
        total = self.energy(positions).sum()
        (slope,) = torch.autograd.grad(total, positions, create_graph=True)
        return -slope / self.log_mass.exp()


def loss(output, target):
    return F.mse_loss(output, target)
