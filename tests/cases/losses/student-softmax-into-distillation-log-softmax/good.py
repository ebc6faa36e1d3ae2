"""gradcli check good.py:Model --verify --input 7x6 --target 7x5 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(6, 10)
        self.out = nn.Linear(10, 5)

    def forward(self, x):
        return self.out(F.silu(self.hidden(x)))


def loss(output, target):
    student = F.log_softmax(output, dim=-1)
    return F.kl_div(student, F.softmax(target, dim=-1), reduction="batchmean")
