"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

A term multiplied by 0 mentions every parameter, as distributed training wants, and the reported
accuracy is not in the loss.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        touch = 0.0 * sum(p.sum() for p in self.parameters())
        return self.head(self.body(x)), touch


history = []


def loss(output, target):
    logits, touch = output
    history.append((logits.argmax(1) == target).float().mean().item())
    return F.cross_entropy(logits, target) + touch
