"""gradcli run bad.py

The linear decay is told the number of epochs as its number of steps, so the rate is 0 from the
eighth of 120 steps on.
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


epochs, data = 8, [batch() for _ in range(15)]
total = epochs
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: max(0.0, 1 - t / total))
for epoch in range(epochs):
    for x, y in data:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        decay.step()  # finds: no-update encoder.weight encoder.bias
        optimizer.zero_grad()
