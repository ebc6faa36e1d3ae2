"""gradcli run good.py

An AUC hinge over every positive and negative pair, with eight of each.
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(6, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def as_column(v):
    return v.unsqueeze(1)


for step in range(12):
    positives = model(torch.randn(8, 6) + 0.3).view(-1)
    negatives = model(torch.randn(8, 6)).view(-1)
    margins = as_column(positives) - negatives
    optimizer.zero_grad()
    (1 - margins).clamp(min=0).pow(2).mean().backward()
    optimizer.step()
