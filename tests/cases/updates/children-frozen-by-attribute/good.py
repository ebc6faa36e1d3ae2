"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

from collections import OrderedDict

model = nn.Sequential(OrderedDict(stem=nn.Linear(6, 10), act=nn.Tanh(), mid=nn.Linear(10, 10), fc=nn.Linear(10, 2)))
for child in list(model.children())[:-1]:
    child.requires_grad_(False)

optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
for epoch in range(12):
    x = torch.randn(16, 6)
    cost = F.l1_loss(model(x), x[:, :2])
    optimizer.zero_grad()
    cost.backward()
    optimizer.step()
