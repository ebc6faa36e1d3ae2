"""gradcli check bad.py:Model --verify --input 9x6 --input 9:int64:0..4 --target 9x1 --loss bad.py:loss

Nine log-probabilities times a 9x1 advantage broadcast to 9x9 with no warning, so every action is
weighted by the mean advantage.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 16)
        self.policy = nn.Linear(16, 4)
        self.value = nn.Linear(16, 1)

    def forward(self, state, action):
        h = torch.tanh(self.body(state))
        log_probs = self.policy(h).log_softmax(dim=-1)
        return log_probs[torch.arange(len(action)), action], self.value(h)


def loss(output, target):
    log_prob, value = output
    advantage = target - value
    actor = -(log_prob * advantage.detach()).mean()  # finds: loss-broadcast
    critic = advantage.pow(2).mean()
    return actor + 0.5 * critic
