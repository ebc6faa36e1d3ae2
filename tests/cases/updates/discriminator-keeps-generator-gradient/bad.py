"""gradcli run bad.py

Each optimizer is cleared right after its own step, so what the generator's loss leaves on the
discriminator is added to the discriminator's next update.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(4, 16)
        self.emit = nn.Linear(16, 3)

    def forward(self, z):
        return self.emit(F.silu(self.expand(z)))


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(3, 16)
        self.score = nn.Linear(16, 1)

    def forward(self, x):
        return self.score(F.silu(self.features(x)))


generator, discriminator = Generator(), Discriminator()
g_opt = torch.optim.Adam(generator.parameters(), lr=0.005)
d_opt = torch.optim.Adam(discriminator.parameters(), lr=0.005)

for step in range(10):
    real = torch.randn(32, 3) * 0.3 + 1.5
    fake = generator(torch.randn(32, 4))

    d_loss = (discriminator(real) - 1).square().mean() + discriminator(fake.detach()).square().mean()
    d_loss.backward()
    d_opt.step()
    d_opt.zero_grad()

    g_loss = (discriminator(fake) - 1).square().mean()
    g_loss.backward()  # finds: unintended-update discriminator.features.weight discriminator.features.bias
    g_opt.step()
    g_opt.zero_grad()

print(f"final loss {g_loss.item():.4f}")
