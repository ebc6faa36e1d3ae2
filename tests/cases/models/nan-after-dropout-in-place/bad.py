"""gradcli check bad.py:Model --input 4x8"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = F.dropout(self.a(x).exp(), 0.5)
        h = h.pow(0.5) * 1  # finds: non-finite a.weight
        return self.head(h)


# The counts vary with the random stream.
