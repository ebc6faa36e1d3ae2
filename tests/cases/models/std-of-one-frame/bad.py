"""gradcli check bad.py:Model --verify --input 4x4x24

The two strided convolutions leave a single frame, and the unbiased standard deviation of one
element is NaN.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv1d(4, 8, 4, stride=4)
        self.conv2 = nn.Conv1d(8, 8, 4, stride=4)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        h = F.gelu(self.conv1(x))
        h = F.gelu(self.conv2(h))
        mean = h.mean(dim=-1)
        spread = h.std(dim=-1)  # finds: non-finite conv1.weight conv1.bias
        return self.head(torch.cat([mean, spread], dim=-1))
