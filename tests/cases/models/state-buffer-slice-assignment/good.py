"""gradcli check good.py:Model --verify --input 3x5x4"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drive = nn.Linear(4, 6)
        self.decay = nn.Parameter(torch.full((6,), 0.9))
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        u = self.drive(x)
        states = u.new_zeros(u.size(0), u.size(1) + 1, 6)
        for t in range(u.size(1)):
            carried = self.decay * states[:, t].clone()
            updated = torch.tanh(carried + u[:, t])
            states[:, t + 1] = updated
        return self.head(states[:, 1:])
