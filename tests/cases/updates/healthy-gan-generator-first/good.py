"""gradcli run good.py

The generator's loss leaves gradients on the discriminator, but they are cleared before its own two
backward passes, and each network is clipped just before its own step.
"""

import torch
from torch import nn

torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
discriminator = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1), nn.Sigmoid())
g_opt = torch.optim.Adam(generator.parameters(), lr=0.005, betas=(0.5, 0.999))
d_opt = torch.optim.Adam(discriminator.parameters(), lr=0.005, betas=(0.5, 0.999))
criterion = nn.BCELoss()
ones, zeros = torch.ones(32, 1), torch.zeros(32, 1)

for step in range(14):
    real = torch.randn(32, 2) * 0.4 + 1.5
    fake = generator(torch.randn(32, 4))

    g_opt.zero_grad()
    g_loss = criterion(discriminator(fake), ones)
    g_loss.backward()
    nn.utils.clip_grad_norm_(generator.parameters(), 0.1)
    g_opt.step()

    real_loss = criterion(discriminator(real), ones)
    fake_loss = criterion(discriminator(fake.detach()), zeros)
    d_opt.zero_grad()
    real_loss.backward()
    fake_loss.backward()
    nn.utils.clip_grad_norm_(discriminator.parameters(), 0.1)
    d_opt.step()

print(f"final loss {g_loss.item():.4f}")
