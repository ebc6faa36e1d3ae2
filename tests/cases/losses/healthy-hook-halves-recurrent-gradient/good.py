"""gradcli check good.py:Model --verify --input 5x6 --target 5x3 --loss good.py:loss

A hook halves the gradient at each unrolled step on purpose, which is a scaling backward.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.represent = nn.Linear(6, 8)
        self.dynamics = nn.Linear(8, 8)
        self.value = nn.Linear(8, 1)

    def forward(self, observation):
        state = torch.tanh(self.represent(observation))
        values = []
        for _ in range(3):
            state = torch.tanh(self.dynamics(state))
            if state.requires_grad:
                state.register_hook(lambda grad: 0.5 * grad)
            values.append(self.value(state))
        return torch.cat(values, dim=1)


def loss(output, target):
    return F.mse_loss(output, target)
