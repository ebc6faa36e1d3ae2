"""gradcli check good.py:Model --verify --input 4x5 --input 4x5 --target 4 --loss good.py:loss"""

import copy

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        self.target = copy.deepcopy(self.online)
        for p in self.target.parameters():
            p.requires_grad = False

    def forward(self, state, next_state):
        return self.online(state), self.target(next_state).amax(dim=-1)


def loss(output, target):
    q_values, next_value = output
    return F.mse_loss(q_values.amax(dim=-1), target + 0.99 * next_value)
