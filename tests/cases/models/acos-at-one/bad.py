"""gradcli check bad.py:Model --verify --input 128x8

Cosines on the diagonal round to 1 or just above it, where acos has an infinite slope or is NaN.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 6)
        self.bandwidth = nn.Parameter(torch.tensor(0.8))
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        z = F.normalize(self.embed(x), dim=-1)
        cosine = z @ z.t()
        angle = torch.acos(cosine)  # finds: non-finite bandwidth embed.weight
        affinity = torch.softmax(-angle / self.bandwidth, dim=-1)
        return self.head(affinity @ z)


# The counts vary with rounding.
