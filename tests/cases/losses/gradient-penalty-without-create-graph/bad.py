"""gradcli check bad.py:Model --verify --input 6x5 --input 6x5

The critic's slope is taken without create_graph=True, so the gradient penalty is a constant to
autograd.
"""

import torch
import torch.nn as nn

PENALTY_WEIGHT = 10.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(5, 16), nn.Softplus(), nn.Linear(16, 1, bias=False))

    def forward(self, real, fake):
        share = torch.rand(len(real), 1)
        between = (share * real + (1 - share) * fake).requires_grad_(True)
        score = self.critic(between).sum()
        (slope,) = torch.autograd.grad(score, between, retain_graph=True)  # finds: dead-term
        penalty = (slope.norm(dim=1) - 1).square().mean()
        distance = self.critic(fake).mean() - self.critic(real).mean()
        return distance + PENALTY_WEIGHT * penalty
