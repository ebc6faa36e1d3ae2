"""gradcli check good.py:Model --input 4x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        noise = torch.distributions.Normal(self.a(x), 1.0)
        z = noise.rsample()
        return self.head(z)
