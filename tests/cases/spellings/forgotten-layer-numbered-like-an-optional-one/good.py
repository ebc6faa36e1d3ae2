"""gradcli run good.py"""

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
        self.fc3 = nn.Linear(6, 6)

    def forward(self, x):
        h = self.fc1(x)
        if random.random() < 0.5:
            h = h + self.fc2(torch.tanh(h))
        return self.fc3(h)


model = Model()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 6)
random.seed(0)
for step in range(20):
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()
