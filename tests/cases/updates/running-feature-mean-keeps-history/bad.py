"""gradcli run bad.py

A moving average for monitoring is updated from live features, so it chains every step's graph.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Monitored(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 8)
        self.out = nn.Linear(8, 1)
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        h = torch.tanh(self.fc(x))
        self.centre = 0.9 * self.centre + 0.1 * h.mean(0)  # finds: graph-retained
        return self.out(h)


model = Monitored()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(40):
    x = torch.randn(12, 5)
    opt.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    opt.step()
