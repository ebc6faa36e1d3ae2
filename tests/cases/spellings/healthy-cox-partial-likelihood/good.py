"""gradcli run good.py

Risk sets compare all pairs on purpose.
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(6, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(12):
    x, time = torch.randn(16, 6), torch.rand(16)
    risk = model(x).squeeze(1)
    at_risk = (time >= time.reshape(-1, 1)).float()
    cost = -(risk - (at_risk * risk.exp()).sum(1).log()).mean()
    optimizer.zero_grad()
    cost.backward()
    optimizer.step()
