"""gradcli check good.py:Model --verify --input 4x5x3 --target 4x2 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 6)
        self.readout = nn.Linear(6, 2)

    def forward(self, sequence):
        hidden = sequence.new_zeros(sequence.size(0), 6)
        for frame in sequence.unbind(1):
            hidden = self.cell(frame, hidden)
        return self.readout(hidden)


def loss(output, target):
    return F.mse_loss(output, target)
