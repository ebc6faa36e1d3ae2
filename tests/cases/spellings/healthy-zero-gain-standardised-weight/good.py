"""gradcli check good.py:Model --verify --input 4x6

The gain starts at zero and gets a gradient, so the weight trains from the second step. It reaches
batch_norm through a view and a product, not as a leaf.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.gain = nn.Parameter(torch.zeros(8, 1))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.stem(x)
        scale = self.gain.view(-1) * 0.5
        weight = F.batch_norm(self.weight[None], None, None, weight=scale, training=True)[0]
        return self.head(h + F.linear(h.relu(), weight))
