"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

Softmax and sigmoid outputs go into logit losses, but as their targets.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 4)
        self.second = nn.Linear(6, 4)

    def forward(self, x):
        return self.first(x), self.second(x)


def loss(output, target):
    a, b = output
    hard = F.cross_entropy(a, target) + F.cross_entropy(b, target)
    a_from_b = F.cross_entropy(a, b.softmax(1))
    b_from_a = F.binary_cross_entropy_with_logits(b, torch.sigmoid(a))
    return hard + 0.5 * (a_from_b + b_from_a)
