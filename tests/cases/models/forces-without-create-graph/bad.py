"""gradcli check bad.py:Model --verify --input 5x3 --target 5x3 --loss bad.py:loss

The forces come from autograd.grad without create_graph=True, so they carry no history and the
energy network is not trained.
"""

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
        (slope,) = torch.autograd.grad(total, positions, retain_graph=True)  # finds: detached energy.0.weight energy.0.bias
        return -slope / self.log_mass.exp()


def loss(output, target):
    return F.mse_loss(output, target)
