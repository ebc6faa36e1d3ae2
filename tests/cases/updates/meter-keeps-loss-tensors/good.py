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


class Meter:
    def __init__(self):
        self.values = {}

    def update(self, **named):
        for key, value in named.items():
            self.values.setdefault(key, []).append(value)


model, meter = Net(), Meter()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(40):
    x, y = batch()
    ce = F.cross_entropy(model(x), y)
    optimizer.zero_grad(set_to_none=True)
    ce.backward()
    optimizer.step()
    meter.update(ce=ce.item())
