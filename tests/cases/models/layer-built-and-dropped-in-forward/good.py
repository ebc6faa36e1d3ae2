"""gradcli check good.py:Model --input 4x8"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = F.layer_norm(x, [8])
        return self.head(self.a(x))
