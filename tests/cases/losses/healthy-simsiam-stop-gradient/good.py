"""gradcli check good.py:Model --verify --input 5x6 --input 5x6

Each view predicts the other's detached projection, on purpose.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.predictor = nn.Linear(8, 8)

    def forward(self, a, b):
        za, zb = self.body(a), self.body(b)
        pa, pb = self.predictor(za), self.predictor(zb)
        return -(F.cosine_similarity(pa, zb.detach()).mean() + F.cosine_similarity(pb, za.detach()).mean()) / 2
