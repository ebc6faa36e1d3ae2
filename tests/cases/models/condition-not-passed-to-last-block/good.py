"""gradcli check good.py:Model --verify --input 4x6 --input 4x1"""

import torch.nn as nn
import torch.nn.functional as F


class ResBlock(nn.Module):
    def __init__(self, width, cond_width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.film = nn.Linear(cond_width, 2 * width)

    def forward(self, x, time=None):
        h = self.linear(x)
        if time is not None:
            scale, shift = self.film(time).chunk(2, dim=-1)
            h = h * (1 + scale) + shift
        return x + F.silu(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Linear(1, 4), nn.SiLU())
        self.first = ResBlock(6, 4)
        self.middle = ResBlock(6, 4)
        self.final = ResBlock(6, 4)

    def forward(self, x, t):
        emb = self.time_mlp(t)
        x = self.first(x, time=emb)
        x = self.middle(x, time=emb)
        return self.final(x, time=emb)
