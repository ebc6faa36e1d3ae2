"""gradcli run bad.py"""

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
for _ in range(5):
    fake = maker(torch.randn(16, 4))
    judge.zero_grad()
    (critic(fake.detach()).sigmoid().mean() - critic(x).sigmoid().mean()).backward()
    judge.step()
    make.zero_grad()
    score = critic(fake.data)  # finds: detached maker.weight
    (-score.mean()).backward()
    make.step()
