"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
x = torch.randn(64, 3, requires_grad=True)

for step in range(12):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), x.detach().sum(1, keepdim=True))
    loss.backward()
    optimizer.step()

print(f"{loss.item():.4f}")
