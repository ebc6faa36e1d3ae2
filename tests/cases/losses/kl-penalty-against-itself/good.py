"""gradcli check good.py:Model --verify --input 8x6 --input 8x4 --input 8:int64:0..4 --input 8"""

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
        before = Categorical(logits=step["logits"])
        step["logits"] = self.policy(step["observation"])
        now = Categorical(logits=step["logits"])
        gain = ((now.log_prob(action) - old_log_prob).exp() * advantage).mean()
        divergence = kl_divergence(before, now).mean()
        return KL_WEIGHT * divergence - gain
