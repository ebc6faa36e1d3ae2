"""A row of zeros, which cannot be normalised, comes up after 300 steps."""

import torch
from torch import nn

model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(400):
    x, y = torch.randn(16, 8), torch.randn(16, 1)
    if step == 300:
        x[3] = 0
    x = x / x.norm(dim=1, keepdim=True)
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
