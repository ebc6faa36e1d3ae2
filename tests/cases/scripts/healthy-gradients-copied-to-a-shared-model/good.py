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


shared, local = Net(), Net()
optimizer = torch.optim.Adam(shared.parameters())
for _ in range(12):
    local.load_state_dict(shared.state_dict())
    local.zero_grad()
    mse(local).backward()
    for mine, theirs in zip(local.parameters(), shared.parameters()):
        theirs.grad = mine.grad.clone()
    optimizer.step()
