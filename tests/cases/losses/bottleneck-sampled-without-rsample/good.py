"""gradcli check good.py:Model --verify --input 6x8 --target 6:int64:0..4 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 6)
        self.classifier = nn.Linear(3, 4)

    def forward(self, x):
        mu, raw = self.encoder(x).chunk(2, dim=-1)
        posterior = Normal(mu, F.softplus(raw) + 0.01)
        z = posterior.rsample()
        return self.classifier(z), kl_divergence(posterior, Normal(0.0, 1.0)).sum(-1).mean()


def loss(output, target):
    logits, rate = output
    return F.cross_entropy(logits, target) + 0.1 * rate
