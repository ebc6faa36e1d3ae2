"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


@torch.jit.script
def squash(h):
    return h.tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = squash(self.a(x))
        return self.head(h)
