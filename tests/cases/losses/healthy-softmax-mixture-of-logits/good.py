"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The softmax only weighs the experts; what reaches cross-entropy is logits.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3)
        self.experts = nn.Linear(6, 12)

    def forward(self, x):
        share = F.softmax(self.router(x), dim=-1)
        logits = self.experts(x).view(-1, 3, 4)
        return torch.einsum("be,bec->bc", share, logits)


def loss(output, target):
    return F.cross_entropy(output, target)
