"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The reference is a frozen copy, so the KL term is at its minimum, with no gradient, until the first
update moves the policy.
"""

import copy

import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

KL_WEIGHT = 0.1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def forward(self, x):
        return self.policy(x), self.reference(x)


def loss(output, target):
    logits, reference_logits = output
    divergence = kl_divergence(Categorical(logits=logits), Categorical(logits=reference_logits)).mean()
    return F.cross_entropy(logits, target) + KL_WEIGHT * divergence
