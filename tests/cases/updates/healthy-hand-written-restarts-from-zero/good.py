"""gradcli run good.py

Each snapshot cycle takes the rate down to 0, and the next restarts it.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.encoder(x)))


def batch(n=16):
    x = torch.randn(n, 6)
    return x, x[:, :3].argmax(1)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
snapshots = []
for cycle in range(5):
    for rate in 0.1 * (1 + np.cos(np.linspace(0, np.pi, 14))):
        for group in opt.param_groups:
            group["lr"] = float(rate)
        x, y = batch()
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
    snapshots.append(copy.deepcopy(model.state_dict()))
