"""gradcli run bad.py

zero_grad is named but never called, so each step applies the sum of all gradients so far.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

x = torch.randn(32, 5)
y = x.sum(dim=1, keepdim=True)

model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(12):
    optimizer.zero_grad
    loss = F.mse_loss(model(x), y)
    loss.backward()  # finds: stale-gradient 0.weight 0.bias
    optimizer.step()

print(f"final loss {loss.item():.4f}")
