"""gradcli run good.py

no_grad and .item() are used only for validation, logging and an averaged copy that is not meant to
be optimised.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


x = torch.randn(64, 6)
y = x[:, :1] + 0.5 * x[:, 1:2]

model = Net()
average = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for epoch in range(3):
    model.train()
    running = 0.0
    for xb, yb in zip(x[:48].split(16), y[:48].split(16)):
        optimizer.zero_grad()
        loss = F.mse_loss(model(xb), yb)
        running += loss.item()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters()):
                slow.lerp_(fast, 0.3)

    model.eval()
    with torch.no_grad():
        held_out = F.mse_loss(model(x[48:]), y[48:]).item()
        smoothed = F.mse_loss(average(x[48:]), y[48:]).item()
    print(f"epoch {epoch} train {running / 3:.3f} val {held_out:.3f} ema {smoothed:.3f}")

print(f"final loss {loss.item():.4f}")
