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


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
data = [batch(8) for _ in range(6)]
every = 2
for epoch in range(5):
    for i, (x, y) in enumerate(data):
        if i % every == 0:
            optimizer.zero_grad()
        (F.cross_entropy(model(x), y) / every).backward()
        if (i + 1) % every == 0:
            optimizer.step()
    if len(data) % every:
        optimizer.step()
