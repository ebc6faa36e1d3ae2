"""gradcli check good.py:Model --verify --input 128x8"""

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
        angle = torch.acos(cosine.clamp(-1.0 + 1e-6, 1.0 - 1e-6))
        affinity = torch.softmax(-angle / self.bandwidth, dim=-1)
        return self.head(affinity @ z)
