"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
for _ in range(60):
    optimizer.zero_grad()
    F.relu(0.1 - model(x) * x[:, :1].sign()).mean().backward()
    optimizer.step()
