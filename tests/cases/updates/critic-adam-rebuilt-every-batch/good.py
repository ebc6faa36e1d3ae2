"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(6, 8)
        self.label = nn.Linear(8, 2)

    def forward(self, x):
        h = torch.tanh(self.features(x))
        return h, self.label(h)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.domain = nn.Linear(8, 1, bias=False)

    def forward(self, h):
        return self.domain(h)


encoder, critic = Encoder(), Critic()
encoder_opt = torch.optim.Adam(encoder.parameters(), lr=0.01)
critic_opt = torch.optim.Adam(critic.parameters(), lr=0.01)

for step in range(16):
    source, target = torch.randn(24, 6), torch.randn(24, 6) + 1.0
    source_h, logits = encoder(source)
    target_h, _ = encoder(target)

    loss = F.cross_entropy(logits, (source[:, 0] > 0).long()) + 0.1 * F.softplus(-critic(target_h)).mean()
    encoder_opt.zero_grad()
    loss.backward()
    encoder_opt.step()

    critic_loss = F.softplus(-critic(source_h.detach())).mean() + F.softplus(critic(target_h.detach())).mean()
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()

print(f"final loss {loss.item():.4f}")
