"""gradcli run good.py

The first gradient only moves the weights to a nearby worst case and is cleared on purpose; the
move is undone and the second gradient is stepped once.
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
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
params = list(model.parameters())

for step in range(14):
    x = torch.randn(32, 6)
    y = x[:, :3].argmax(1)

    F.cross_entropy(model(x), y).backward()
    with torch.no_grad():
        scale = 0.05 / (nn.utils.get_total_norm([p.grad for p in params]) + 1e-12)
        nudges = [p.grad * scale for p in params]
        for p, nudge in zip(params, nudges):
            p.add_(nudge)
    optimizer.zero_grad()

    loss = F.cross_entropy(model(x), y)
    loss.backward()
    with torch.no_grad():
        for p, nudge in zip(params, nudges):
            p.sub_(nudge)
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
