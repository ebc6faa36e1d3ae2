"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The same input is compared across two dropout masks, so the term is not a value against itself.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return [self.head(F.dropout(self.body(x), 0.3, training=True)) for _ in range(2)]


def loss(output, target):
    p, q = (o.log_softmax(-1) for o in output)
    agreement = F.kl_div(p, q, log_target=True, reduction="batchmean")
    return F.nll_loss(p, target) + F.nll_loss(q, target) + agreement
