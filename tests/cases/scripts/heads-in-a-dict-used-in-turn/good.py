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
model = Net()
heads = {name: nn.Linear(1, 1) for name in "ab"}
model.heads = nn.ModuleDict(heads)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for name in "aabbaabb":
    optimizer.zero_grad()
    F.mse_loss(model.heads[name](model(x)), y).backward()
    optimizer.step()
