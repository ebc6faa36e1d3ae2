"""gradcli check bad.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.register_buffer("memory", torch.zeros(4, 8))

    def forward(self, x):
        self.memory.data.copy_(self.a(x))  # finds: detached a.weight
        return self.head(self.memory)
