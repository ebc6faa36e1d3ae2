"""gradcli run good.py

Each block is skipped in some steps and has no gradient then, but all of them are trained over the
run.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 12)
        self.blocks = nn.ModuleList(nn.Linear(12, 12) for _ in range(3))
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        h = self.stem(x)
        for block in self.blocks:
            if self.training and random.random() < 0.5:
                continue
            h = h + torch.tanh(block(h))
        return self.head(h)


random.seed(0)
x = torch.randn(32, 6)
y = (x[:, 0] > 0).long()

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(12):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
