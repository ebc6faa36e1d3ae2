"""gradcli check bad.py:Model --verify --input 4x3x7 --target 4x7:int64:0..3 --loss bad.py:loss

The tagger's sigmoid output is flattened and masked, then given to BCEWithLogitsLoss.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 6, 3, padding=1)
        self.score = nn.Linear(6, 1)
        self.act = nn.Sigmoid()

    def forward(self, x):
        h = torch.tanh(self.conv(x)).transpose(1, 2)
        return self.act(self.score(h)).squeeze(-1)  # finds: double-activation


def loss(output, target):
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    labels = target.reshape(-1)
    known = labels != 2
    return criterion(output.reshape(-1)[known], labels[known].to(output.dtype))
