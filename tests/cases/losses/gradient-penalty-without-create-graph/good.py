"""gradcli check good.py:Model --verify --input 6x5 --input 6x5"""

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
        (slope,) = torch.autograd.grad(score, between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        distance = self.critic(fake).mean() - self.critic(real).mean()
        return distance + PENALTY_WEIGHT * penalty
