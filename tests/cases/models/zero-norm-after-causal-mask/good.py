"""gradcli check good.py:Model --verify --input 2x5x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24, bias=False)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 8**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
        h = x + scores.softmax(dim=-1) @ v
        motion = h - h[:, :1]
        direction = motion / (motion.norm(dim=-1, keepdim=True) + 1e-2)
        pooled = torch.tanh(direction).mean(dim=1)
        return self.head(pooled)
