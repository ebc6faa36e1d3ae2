"""gradcli run bad.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
model = nn.Sequential(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(12):
    if step == 3:
        model[0].bias.data -= 100
    optimizer.zero_grad()
    out = model(x).relu()  # finds: zero-gradient 0.weight @3
    F.mse_loss(out, y.abs()).backward()
    optimizer.step()
