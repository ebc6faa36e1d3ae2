"""gradcli run good.py

Private training clips each sample's gradient on its own, adds it to a separate sum and clears it;
the noisy mean is then stepped once.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
params = list(model.parameters())
bound, noise = 1.0, 0.1

for step in range(12):
    x = torch.randn(8, 6)
    y = x[:, :3].argmax(1)
    sums = [torch.zeros_like(p) for p in params]
    for i in range(len(x)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[i : i + 1]), y[i : i + 1]).backward()
        nn.utils.clip_grad_norm_(params, bound)
        for total, p in zip(sums, params):
            total += p.grad
    for total, p in zip(sums, params):
        p.grad = (total + noise * bound * torch.randn_like(total)) / len(x)
    optimizer.step()

with torch.no_grad():
    print(f"final loss {F.cross_entropy(model(x), y).item():.4f}")
