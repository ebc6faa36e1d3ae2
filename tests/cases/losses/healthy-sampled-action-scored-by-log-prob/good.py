"""gradcli check good.py:Model --verify --input 6x5

A score-function estimator: the sample is meant to carry no gradient, and its density is in the
loss.
"""

import torch
import torch.nn.functional as F
from torch import distributions, nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(5, 2)
        self.log_scale = nn.Parameter(torch.zeros(2))
        self.critic = nn.Linear(7, 1)

    def forward(self, state):
        policy = distributions.Normal(self.actor(state), self.log_scale.exp())
        action = policy.sample()
        reward = -(action - state[:, :2]).square().sum(1)
        value = self.critic(torch.cat([state, action], 1)).squeeze(1)
        advantage = (reward - value).detach()
        return -(policy.log_prob(action).sum(1) * advantage).mean() + F.mse_loss(value, reward)
