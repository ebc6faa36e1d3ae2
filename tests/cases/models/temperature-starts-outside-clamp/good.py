"""gradcli check good.py:Model --verify --input 4x6"""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 4)
        self.prototypes = nn.Parameter(torch.randn(3, 4))
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, x):
        features = F.normalize(self.embed(x), dim=-1)
        cosine = features @ F.normalize(self.prototypes, dim=-1).T
        scale = self.log_scale.clamp(max=math.log(100)).exp()
        return scale * cosine
