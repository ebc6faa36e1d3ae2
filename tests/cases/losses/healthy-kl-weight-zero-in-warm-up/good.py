"""gradcli check good.py:Model --verify --input 6x8 --target 6x8 --loss good.py:loss

The KL weight is a tensor that starts at 0 and grows with the step counter, so the term has no
gradient yet, as intended.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 6)
        self.decoder = nn.Linear(3, 8)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        kl = 0.5 * (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean()
        beta = ((self.step - 100) / 1000).clamp(0, 1)
        if self.training:
            self.step += 1
        return self.decoder(z), beta * kl


def loss(output, target):
    reconstruction, weighted_kl = output
    return F.mse_loss(reconstruction, target) + weighted_kl
