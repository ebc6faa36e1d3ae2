"""A layer and its port, which has the tanh form of GELU where the original has the exact one."""

import torch.nn.functional as F
from torch import nn


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        hidden = F.gelu(self.first(x), approximate="tanh")
        return self.second(hidden) + x
