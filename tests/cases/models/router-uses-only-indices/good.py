"""gradcli check good.py:Model --verify --input 6x8"""

import torch
import torch.nn as nn


class SparseMixture(nn.Module):
    def __init__(self, width, experts, k):
        super().__init__()
        self.k = k
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.Parameter(torch.randn(experts, width, width) / width**0.5)

    def forward(self, x):
        scores = self.router(x).softmax(dim=-1)
        best = scores.topk(self.k, dim=-1)
        answers = torch.einsum("bi,bkio->bko", x, self.experts[best.indices])
        return (answers * best.values.unsqueeze(-1)).sum(dim=1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(8, 8)
        self.moe = SparseMixture(8, experts=4, k=2)
        self.out = nn.Linear(8, 3)

    def forward(self, x):
        h = self.inp(x)
        return self.out(h + self.moe(h))
