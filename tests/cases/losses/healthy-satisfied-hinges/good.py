"""gradcli check good.py:Model --verify --input 6x8 --target 6x3 --loss good.py:loss

Both limits are met, so the relu and the clamp give zero terms with zero gradients until a limit is
crossed.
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
        return self.head(torch.tanh(self.body(x))), self.body.weight.norm(dim=1)


def loss(output, target):
    action, row_norms = output
    out_of_range = F.relu(action.abs() - 5.0).mean()
    too_long = (row_norms - 3.0).clamp(min=0).square().sum()
    return F.mse_loss(action, target) + 10 * out_of_range + too_long
