"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]


def mse(model):
    return F.mse_loss(model(x), y)


class Memory(Net):
    mean = 0

    def forward(self, x):
        h = self.body(x).tanh()
        self.mean = 0.9 * self.mean + 0.1 * h.mean(0).detach()
        return self.head(h - self.mean)


model = Memory()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    optimizer.zero_grad()
    mse(model).backward()
    optimizer.step()
