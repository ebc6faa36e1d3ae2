"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.edges = nn.Parameter(torch.randn(2))

    def forward(self, x):
        adjacency = torch.sparse_coo_tensor([[0, 1], [1, 0]], self.edges.exp(), (2, 2)).coalesce()
        weights = adjacency._values()  # finds: detached edges
        return self.head(self.a(x)) * weights
