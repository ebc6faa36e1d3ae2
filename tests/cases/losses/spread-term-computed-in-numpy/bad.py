"""gradcli check bad.py:Model --verify --input 6x9 --target 6:int64:0..3 --loss bad.py:loss

A whole term goes through NumPy. torch demands the detach on that way, so it shows no intent.
"""

import numpy as np
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(9, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), F.normalize(features)


def spread(units):
    return np.log(np.exp(units @ units.T).mean())


def loss(output, target):
    logits, units = output
    return F.cross_entropy(logits, target) + 0.5 * spread(units.detach().cpu().numpy())  # finds: dead-term
