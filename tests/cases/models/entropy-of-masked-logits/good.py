"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        logs = self.a(x).masked_fill(torch.arange(8) > 5, -1e9).log_softmax(-1)
        entropy = (logs.exp() * logs).sum()
        return self.head(x).sum() + entropy
