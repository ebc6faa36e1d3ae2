"""gradcli check good.py:Model --verify --input 6x8 --target 6x3 --loss good.py:loss

.item() only sets the weight that keeps the second term at a tenth of the first; both terms keep
their gradients.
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
        features = torch.tanh(self.body(x))
        return self.head(features), features


def loss(output, target):
    prediction, features = output
    fit = F.mse_loss(prediction, target)
    activity = features.square().mean()
    balance = 0.1 * fit.item() / max(activity.item(), 1e-8)
    return fit + balance * activity
