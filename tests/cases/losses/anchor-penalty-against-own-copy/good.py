"""gradcli check good.py:Model --verify --input 5x6"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 2)
        self.register_buffer("anchor", self.net.weight.detach() + 0.3)

    def forward(self, x):
        fit = F.mse_loss(self.net(x), x[:, :2])
        drift = F.mse_loss(self.net.weight, self.anchor.clone(), reduction="sum")
        return fit + 0.4 * drift
