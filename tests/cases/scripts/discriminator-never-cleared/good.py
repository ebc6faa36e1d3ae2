"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(3, 12)
        self.sample = nn.Linear(12, 2)

    def forward(self, x):
        return self.sample(torch.tanh(self.expand(x)))


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(2, 12)
        self.score = nn.Linear(12, 1)

    def forward(self, x):
        return self.score(torch.tanh(self.features(x)))


generator, discriminator = Generator(), Discriminator()
g_opt = torch.optim.Adam(generator.parameters(), lr=0.01)
d_opt = torch.optim.Adam(discriminator.parameters(), lr=0.01)

for step in range(6):
    real = torch.randn(32, 2) * 0.5 + 2.0
    fake = generator(torch.randn(32, 3))

    d_opt.zero_grad()
    d_loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
    d_loss.backward()
    d_opt.step()

    g_opt.zero_grad()
    g_loss = F.softplus(-discriminator(fake)).mean()
    g_loss.backward()
    g_opt.step()

print(f"final loss {g_loss.item():.4f}")
