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


encoder, probe = Net(), nn.Linear(1, 1)
first = torch.optim.SGD(encoder.parameters(), lr=0.1)
second = torch.optim.SGD(probe.parameters(), lr=0.1)
for _ in range(14):
    first.zero_grad()
    mse(encoder).backward()
    first.step()
for _ in range(14):
    second.zero_grad()
    F.mse_loss(probe(encoder(x).detach()), y).backward()
    second.step()
