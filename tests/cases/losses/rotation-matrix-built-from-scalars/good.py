"""gradcli check good.py:Model --verify --input 9x2 --input 9x2"""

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
        rotation = torch.stack([c, -s, s, c]).view(2, 2)
        moved = points @ rotation.T + self.shift
        return F.mse_loss(moved, matches) + 0.05 * self.angle**2
