"""gradcli check good.py:Model --verify --input 8x6 --target 8x4:int64:0..2 --loss good.py:loss

One sigmoid gates the logits and another only weighs the loss; what goes into the logit loss is
unbounded.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(6, 4)
        self.gate = nn.Linear(6, 4)

    def forward(self, x):
        return self.value(x) * torch.sigmoid(self.gate(x))


def loss(output, target):
    target = target.to(output.dtype)
    p = torch.sigmoid(output)
    miss = p * (1 - target) + (1 - p) * target
    return (miss**2 * F.binary_cross_entropy_with_logits(output, target, reduction="none")).mean()
