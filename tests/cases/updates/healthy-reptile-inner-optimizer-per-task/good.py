"""gradcli run good.py

Each task gets a copy and a new optimizer for five steps; the outer gradient is the difference of
the weights.
"""

import copy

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


meta = Net()
outer = torch.optim.SGD(meta.parameters(), lr=0.5)
for task in range(6):
    learner = copy.deepcopy(meta)
    inner = torch.optim.Adam(learner.parameters(), lr=0.02)
    for _ in range(5):
        x, y = batch()
        inner.zero_grad()
        F.cross_entropy(learner(x), y).backward()
        inner.step()
    for slow, fast in zip(meta.parameters(), learner.parameters()):
        slow.grad = (slow - fast).detach()
    outer.step()
    outer.zero_grad()
