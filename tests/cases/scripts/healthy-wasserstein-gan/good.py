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
maker, critic = nn.Linear(4, 4), Net()
make = torch.optim.Adam(maker.parameters())
judge = torch.optim.Adam(critic.parameters())
for step in range(15):
    judge.zero_grad()
    fake = maker(torch.randn(16, 4))
    mixed = (0.5 * x + 0.5 * fake.data).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    (critic(fake).mean() - critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
    judge.step()
    make.zero_grad()
    if step % 5 == 4:
        (-critic(maker(torch.randn(16, 4))).mean()).backward()
        make.step()
