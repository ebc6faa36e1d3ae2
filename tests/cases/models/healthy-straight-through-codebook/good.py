"""gradcli check good.py:Model --verify --input 6x8 --target 6x8 --loss good.py:loss

The straight-through estimator carries the gradient past argmin to the encoder, and the codebook
learns from its own term.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 4)
        self.codebook = nn.Embedding(6, 4)
        self.decoder = nn.Linear(4, 8)
        self.codes_in_use = 0

    def forward(self, x):
        z = self.encoder(x)
        nearest = torch.cdist(z, self.codebook.weight).argmin(dim=-1)
        self.codes_in_use = len(set(nearest.tolist()))
        code = self.codebook(nearest)
        penalty = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        passed = z + (code - z).detach()
        return self.decoder(passed), penalty


def loss(output, target):
    reconstruction, penalty = output
    return F.mse_loss(reconstruction, target) + penalty
