"""gradcli check bad.py:Model --verify --input 5x6

sign() gives the binary layer's weight a zero gradient, and the head is fed the value from before
the normalisation.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class BinaryLinear(nn.Linear):
    def forward(self, x):
        weight = self.weight.sign()  # finds: zero-gradient binary.weight
        return F.linear(x, weight / self.in_features, self.bias)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.binary = BinaryLinear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 3)
        self.stats = {}

    def forward(self, x):
        x = self.binary(torch.tanh(self.stem(x)))
        self.stats["mean_activation"] = x.detach().mean().item()
        out = self.norm(x)  # finds: dead-end norm.weight norm.bias
        out = self.head(x)
        return out
