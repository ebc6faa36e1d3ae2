"""gradcli check bad.py:Model --verify --input 6x8 --target 6:int64:0..3 --loss bad.py:loss

The hook is only meant to record, but the lambda returns the result of copy_, so the gradient's
absolute value replaces the gradient.
"""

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
            features.register_hook(lambda grad: self.saliency.copy_(grad.abs()))  # finds: wrong-backward body.weight body.bias
        return self.head(features)


def loss(output, target):
    return F.cross_entropy(output, target)
