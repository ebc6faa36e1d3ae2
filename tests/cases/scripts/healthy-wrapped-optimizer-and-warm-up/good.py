"""gradcli run good.py"""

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


class Logged(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


model = Net()
torch.optim.AdamW(model.parameters())
optimizer = Logged(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 1e9)
for _ in range(12):
    optimizer.zero_grad()
    mse(model).backward()
    optimizer.step()
    scheduler.step()
