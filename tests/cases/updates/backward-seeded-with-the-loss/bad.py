"""gradcli run bad.py

The loss is passed as its own seed, so every gradient is multiplied by the loss.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
x = torch.randn(64, 3)
y = x.sum(1, keepdim=True)

for step in range(15):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward(loss)  # finds: loop-order
    optimizer.step()

print(f"{loss.item():.4f}")
