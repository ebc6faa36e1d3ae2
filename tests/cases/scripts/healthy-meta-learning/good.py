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


model = Net()
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    weights = dict(model.named_parameters())
    inner = torch.autograd.grad(mse(model), weights.values(), create_graph=step % 2 == 0)
    fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), inner)}
    optimizer.zero_grad()
    F.mse_loss(torch.func.functional_call(model, fast, x), y).backward()
    optimizer.step()
