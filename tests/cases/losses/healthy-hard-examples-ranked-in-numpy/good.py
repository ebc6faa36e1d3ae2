"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

NumPy only picks the indices of the hardest samples; their losses keep their history.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x))


def loss(output, target):
    each = F.cross_entropy(output, target, reduction="none")
    order = np.argsort(-each.detach().cpu().numpy())
    return each[torch.from_numpy(order[:5])].mean()
