"""gradcli check bad.py:Model --verify --input 2x5x8

The keys are passed through the query's norm, so the key norm is never called.
"""

import torch.nn as nn
import torch.nn.functional as F


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.q_norm = nn.RMSNorm(width)
        self.k_norm = nn.RMSNorm(width)  # finds: unused attn.k_norm.weight
        self.proj = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        q = self.q_norm(q)
        k = self.q_norm(k)
        return self.proj(F.scaled_dot_product_attention(q, k, v))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention(8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head((x + self.attn(x)).mean(dim=1))
