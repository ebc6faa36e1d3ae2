"""gradcli check good.py:Model --verify --input 16x6 --target 16 --loss good.py:loss

Pairwise ranking written as s - s.T on a column.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1, bias=False)

    def forward(self, x):
        return self.fc(x)


def loss(output, target):
    column = target.view(-1, 1)
    better = (column > column.t()).float()
    return (better * F.softplus(-(output - output.t()))).sum() / better.sum()
