"""gradcli check bad.py:Model --verify --input 6x10

torch.normal passes only zeros back, so the encoder learns from the prior alone and never from the
reconstruction.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(10, 3)
        self.log_scale = nn.Parameter(torch.full((3,), -0.5))
        self.decoder = nn.Linear(3, 10)

    def forward(self, x):
        centre, scale = self.encoder(x), self.log_scale.exp()
        code = torch.normal(centre, scale.expand_as(centre))  # finds: cut-path
        prior = (centre.square() + scale.square()).mean() / 2 - self.log_scale.mean()
        return F.mse_loss(self.decoder(code), x) + 0.1 * prior
