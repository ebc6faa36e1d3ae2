"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
cell, head = nn.GRUCell(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1)
state = torch.zeros(16, 8)
for _ in range(4):
    state = cell(x, state)
    optimizer.zero_grad()
    F.mse_loss(head(state), y).backward()
    optimizer.step()
    state = state.detach()
