"""gradcli check good.py:Model --verify --input 6x8 --input 6x12 --target 6:int64:0..3 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F

FEATURE_WEIGHT = 2.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x, teacher_features):
        features = torch.tanh(self.body(x))
        return self.head(features), F.mse_loss(features, teacher_features)


def loss(output, target):
    logits, mismatch = output
    total = F.cross_entropy(logits, target)
    total += FEATURE_WEIGHT * mismatch
    return total
