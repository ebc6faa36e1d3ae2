"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

Probabilities are averaged and logged, so cross-entropy's own softmax changes nothing.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(6, 4) for _ in range(3))

    def forward(self, x):
        probs = torch.stack([member(x).softmax(1) for member in self.members]).mean(0)
        return probs.clamp_min(1e-8).log()


def loss(output, target):
    return nn.CrossEntropyLoss()(output, target)
