"""gradcli run bad.py

One layer is optional and another is forgotten; their like names make them no experts.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(6, 6)
        self.fc2 = nn.Linear(6, 6)
        self.fc3 = nn.Linear(6, 6)  # finds: unused fc3.weight

    def forward(self, x):
        h = self.fc1(x)
        if random.random() < 0.5:
            h = h + self.fc2(torch.tanh(h))
        return h


model = Model()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 6)
random.seed(0)
for step in range(20):
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()
