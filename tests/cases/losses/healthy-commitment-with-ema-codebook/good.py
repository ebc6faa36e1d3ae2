"""gradcli check good.py:Model --verify --input 12x8 --target 12x8 --loss good.py:loss

The codebook is a buffer that follows a moving average through .data, after its rows were copied
out; the encoder learns straight through and from the commitment term.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 4)
        self.decoder = nn.Linear(4, 8)
        self.register_buffer("codebook", 0.5 * torch.randn(6, 4))
        self.register_buffer("usage", torch.ones(6))
        self.register_buffer("totals", self.codebook.clone())

    def forward(self, x):
        z = self.encoder(x)
        nearest = torch.cdist(z.detach(), self.codebook).argmin(dim=1)
        code = self.codebook[nearest]
        if self.training:
            chosen = F.one_hot(nearest, 6).to(z.dtype)
            self.usage.data.lerp_(chosen.sum(dim=0), 0.05)
            self.totals.data.lerp_(chosen.T @ z.data, 0.05)
            self.codebook.data.copy_(self.totals / self.usage[:, None])
        commitment = F.mse_loss(z, code.detach())
        return self.decoder(z + (code - z).detach()), commitment


def loss(output, target):
    reconstruction, commitment = output
    return F.mse_loss(reconstruction, target) + 0.25 * commitment
