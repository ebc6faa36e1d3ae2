"""gradcli check bad.py:Model --verify --input 4x5 --input 4x5 --target 4 --loss bad.py:loss

The target network is the online network under a second name, so freezing it freezes the whole
model.
"""

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        self.target = self.online
        for p in self.target.parameters():
            p.requires_grad = False  # finds: frozen online.0.weight online.0.bias

    def forward(self, state, next_state):
        return self.online(state), self.target(next_state).amax(dim=-1)


def loss(output, target):
    q_values, next_value = output
    return F.mse_loss(q_values.amax(dim=-1), target + 0.99 * next_value)
