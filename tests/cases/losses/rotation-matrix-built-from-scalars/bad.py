"""gradcli check bad.py:Model --verify --input 9x2 --input 9x2

The rotation matrix is rebuilt with torch.tensor, so the angle learns only from its prior.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.tensor(0.4))
        self.shift = nn.Parameter(torch.tensor([0.1, -0.2]))

    def forward(self, points, matches):
        c, s = torch.cos(self.angle), torch.sin(self.angle)
        rotation = torch.tensor([[c, -s], [s, c]], dtype=points.dtype)  # finds: cut-path angle
        moved = points @ rotation.T + self.shift
        return F.mse_loss(moved, matches) + 0.05 * self.angle**2
