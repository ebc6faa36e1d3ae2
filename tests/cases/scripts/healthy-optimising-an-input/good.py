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
model = Net().eval()
picture = x.clone().requires_grad_()
optimizer = torch.optim.Adam([picture], lr=0.1)
for _ in range(12):
    optimizer.zero_grad()
    model(picture).mean().backward()
    optimizer.step()
