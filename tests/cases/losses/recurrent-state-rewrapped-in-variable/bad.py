"""gradcli check bad.py:Model --verify --input 4x5x3 --target 4x2 --loss bad.py:loss

The state is rewrapped in Variable at every time step, so nothing is learnt through time.
"""

import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 6)
        self.readout = nn.Linear(6, 2)

    def forward(self, sequence):
        hidden = sequence.new_zeros(sequence.size(0), 6)
        for frame in sequence.unbind(1):
            hidden = self.cell(frame, Variable(hidden, requires_grad=True))  # finds: cut-path cell.weight_ih cell.weight_hh
        return self.readout(hidden)


def loss(output, target):
    return F.mse_loss(output, target)
