"""gradcli check bad.py:Model --verify --input 8x6 --input 8x2

The sparsity term counts gates above a threshold, which has no gradient.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 10)
        self.value = nn.Linear(6, 10)
        self.out = nn.Linear(10, 2)

    def forward(self, x, y):
        openness = self.gate(x).sigmoid()
        fit = F.mse_loss(self.out(openness * self.value(x)), y)
        in_use = (openness > 0.5).float().mean()  # finds: dead-term
        return fit + 0.3 * in_use
