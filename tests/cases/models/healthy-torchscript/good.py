"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


@torch.jit.script
def swish(x):
    return x * x.sigmoid()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.a = torch.jit.script(self.a)
        self.attend = torch.jit.script(nn.TransformerEncoderLayer(8, 2, 16))

    def forward(self, x):
        return self.head(swish(self.attend(self.a(x))))
