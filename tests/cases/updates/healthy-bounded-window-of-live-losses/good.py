"""gradcli run good.py

The last three losses are kept with their graphs, but their number never grows.
"""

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


from collections import deque

model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.2)
recent = deque(maxlen=3)
for step in range(40):
    x, y = batch()
    value = F.cross_entropy(model(x), y)
    opt.zero_grad()
    value.backward()
    opt.step()
    recent.append(value)
print(f"{(sum(recent) / len(recent)).item():.3f}")
