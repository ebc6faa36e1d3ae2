"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

log_softmax of a log_softmax changes nothing, so the loss and the gradients are those of plain
logits.
"""

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        return F.log_softmax(self.head(F.gelu(self.body(x))), dim=1)


def loss(output, target):
    return F.cross_entropy(output, target)
