"""gradcli check good.py:Model --verify --input 2x4x8"""

import torch.nn as nn
import torch.nn.functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, 2, batch_first=True)
        self.norm2 = nn.LayerNorm(width)
        self.ff = nn.Linear(width, width)
        self.attention_map = None

    def forward(self, x):
        h = self.norm1(x)
        attended, weights = self.attn(h, h, h)
        self.attention_map = weights.detach().cpu()
        x = x + attended
        return x + F.gelu(self.ff(self.norm2(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(8, 8)
        self.block = Block(8)

    def forward(self, x):
        return self.block(self.inp(x))
