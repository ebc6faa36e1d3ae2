"""gradcli run good.py"""

import torch
from torch import nn

torch.manual_seed(0)

x = torch.randn(64, 4)
counts = torch.poisson(torch.exp(0.5 * x[:, 0] + 1.0))

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(10):
    optimizer.zero_grad()
    log_rate = model(x).squeeze(1)
    rate = log_rate.exp()
    loss = (rate - counts * log_rate).mean()
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
