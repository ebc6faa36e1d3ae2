"""gradcli check good.py:Model --verify --input 3x6x8 --input 3:int64:2..6"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24, bias=False)
        self.out = nn.Linear(8, 3)

    def forward(self, x, lengths):
        steps = torch.arange(x.size(1))
        future = steps[None] > steps[:, None]
        padding = steps[None] < (x.size(1) - lengths)[:, None]
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 8**0.5
        scores = scores.masked_fill(future, float("-inf"))
        scores = scores.masked_fill(padding[:, None], -1e9)
        weights = scores.softmax(dim=-1)
        context = weights @ v
        return self.out(context[:, -1])
