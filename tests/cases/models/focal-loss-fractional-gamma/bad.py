"""gradcli check bad.py:Model --verify --input 16x8 --target 16x10:int64:0..2 --loss bad.py:loss

Confident correct predictions make the focal base exactly 0, where a power below 1 has an infinite
slope.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 6)
        self.tags = nn.Parameter(torch.randn(10, 6))

    def forward(self, x):
        z = F.normalize(self.encoder(x), dim=-1)
        return 48.0 * z @ F.normalize(self.tags, dim=-1).t()


def loss(output, target, gamma=0.5):
    bce = F.binary_cross_entropy_with_logits(output, target.float(), reduction="none")
    miss = 1.0 - torch.exp(-bce)
    weight = miss**gamma  # finds: non-finite tags encoder.weight
    return (weight * bce).mean()
