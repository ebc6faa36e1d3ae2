"""gradcli check bad.py:Model --verify --input 5x6

The penalty compares the saved weights with themselves, so it is 0 for good.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 2)
        self.register_buffer("anchor", self.net.weight.detach() + 0.3)

    def forward(self, x):
        fit = F.mse_loss(self.net(x), x[:, :2])
        drift = F.mse_loss(self.anchor, self.anchor.clone(), reduction="sum")  # finds: dead-term
        return fit + 0.4 * drift
