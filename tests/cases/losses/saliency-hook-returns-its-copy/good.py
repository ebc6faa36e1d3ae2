"""gradcli check good.py:Model --verify --input 6x8 --target 6:int64:0..3 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 10)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        features = F.gelu(self.body(x))
        if features.requires_grad:
            self.saliency = torch.zeros_like(features)
            features.register_hook(self.record)
        return self.head(features)

    def record(self, grad):
        self.saliency.copy_(grad.abs())


def loss(output, target):
    return F.cross_entropy(output, target)
