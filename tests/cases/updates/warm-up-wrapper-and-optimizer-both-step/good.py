"""gradcli run good.py"""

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


class Noam:
    def __init__(self, optimizer, warmup):
        self.optimizer, self.warmup, self.count = optimizer, warmup, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.03 * min(self.count**-0.5, self.count * self.warmup**-1.5)
        self.optimizer.step()


model = Net()
adam = torch.optim.Adam(model.parameters(), lr=0.003)
schedule = Noam(adam, warmup=5)
for _ in range(16):
    x, y = batch()
    adam.zero_grad()
    F.cross_entropy(model(x), y).backward()
    schedule.step()
