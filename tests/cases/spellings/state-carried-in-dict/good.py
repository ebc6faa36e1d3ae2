"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

cell, head = nn.GRUCell(6, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.05)
memory = {"h": torch.zeros(16, 8)}


def advance(x):
    memory["h"] = cell(x, memory["h"])
    return head(memory["h"])


for step in range(8):
    x = torch.randn(16, 6)
    optimizer.zero_grad()
    F.mse_loss(advance(x), x[:, :1]).backward()
    optimizer.step()
    memory["h"].detach_()
