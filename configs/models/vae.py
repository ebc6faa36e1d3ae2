"""A VAE whose loss has one dominant term and one dead one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.center = nn.Linear(16, 4)
        self.spread = nn.Linear(16, 4)
        self.decoder = nn.Linear(4, 16)

    def forward(self, x: Tensor) -> Tensor:
        mean, log_var = self.center(x), self.spread(x)
        z = mean + torch.randn_like(mean) * (log_var / 2).exp()
        recon = F.mse_loss(self.decoder(z), x, reduction="sum")
        kl = (mean**2 + log_var.exp() - log_var - 1).mean() / 2
        sparse = z.abs().mean()
        return recon + 0.1 * kl + 0.01 * sparse.item()
