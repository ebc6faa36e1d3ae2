"""gradcli check good.py:Model --verify --input 6x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 4)
        self.factor = nn.Parameter(torch.diag(torch.linspace(0.7, 1.3, 4)))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        covariance = self.factor @ self.factor.t() + 1e-3 * torch.eye(4)
        values, vectors = torch.linalg.eigh(covariance)
        whiten = vectors @ torch.diag(values.rsqrt()) @ vectors.t()
        return self.head(self.encoder(x) @ whiten)
