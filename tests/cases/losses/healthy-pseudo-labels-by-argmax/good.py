"""gradcli check good.py:Model --verify --input 8x6 --input 9x6 --target 8:int64:0..4 --loss good.py:loss

Pseudo-labels and their confidence mask come from the model's own predictions and are meant to be
constant.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x, weak):
        confidence, pseudo = self.head(self.body(weak)).softmax(-1).max(-1)
        keep = (confidence >= confidence.median()).float()
        strong = self.head(self.body(weak.flip(-1)))
        return self.head(self.body(x)), (F.cross_entropy(strong, pseudo, reduction="none") * keep).mean()


def loss(output, target):
    logits, unlabelled = output
    return F.cross_entropy(logits, target) + unlabelled
