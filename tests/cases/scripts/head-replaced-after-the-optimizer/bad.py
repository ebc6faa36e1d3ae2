"""gradcli run bad.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]


def mse(model):
    return F.mse_loss(model(x), y)


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model.head = nn.Linear(8, 1)  # finds: not-in-optimizer head.weight head.bias
for _ in range(6):
    model.zero_grad()
    mse(model).backward()
    optimizer.step()
