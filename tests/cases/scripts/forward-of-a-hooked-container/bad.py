"""gradcli run bad.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model.register_forward_hook(lambda module, args, out: out * 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    out = model.forward(x)  # finds: hook-bypassed
    F.mse_loss(out, y).backward()
    optimizer.step()
