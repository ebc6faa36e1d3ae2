"""gradcli check bad.py:Model --verify --input 8x6 --input 8x4 --input 8:int64:0..4 --input 8

The rollout's logits are overwritten before they are read, so the KL penalty compares the policy
with itself and is 0 for any weights.
"""

import torch.nn as nn
from torch.distributions import Categorical, kl_divergence

KL_WEIGHT = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))

    def forward(self, observation, logits, action, advantage):
        step = {"observation": observation, "logits": logits}
        old_log_prob = Categorical(logits=step["logits"]).log_prob(action)
        step["logits"] = self.policy(step["observation"])
        now = Categorical(logits=step["logits"])
        before = Categorical(logits=step["logits"])
        gain = ((now.log_prob(action) - old_log_prob).exp() * advantage).mean()
        divergence = kl_divergence(before, now).mean()  # finds: dead-term
        return KL_WEIGHT * divergence - gain
