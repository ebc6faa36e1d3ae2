"""gradcli run good.py"""

import torch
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
model = Net()
points = torch.rand(16, 4, requires_grad=True)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(12):
    optimizer.zero_grad()
    u = model(points * 2)
    (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    (slope.sum(1, keepdim=True) + u).square().mean().backward()
    optimizer.step()
