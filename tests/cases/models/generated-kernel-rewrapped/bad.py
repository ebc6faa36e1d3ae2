"""gradcli check bad.py:Model --verify --input 3x5x4

Wrapping the evolved weight in nn.Parameter makes it a new leaf, which cuts off the GRU cell and
the initial weight.
"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.initial = nn.Parameter(torch.randn(4, 4) * 0.5)
        self.evolve = nn.GRUCell(4, 4)
        self.readout = nn.Linear(4, 2)

    def forward(self, snapshots):
        weight = self.initial
        states = []
        for nodes in snapshots:
            weight = nn.Parameter(self.evolve(weight, weight))  # finds: detached initial evolve.weight_ih
            states.append(torch.tanh(nodes @ weight))
        return self.readout(torch.stack(states).mean(0))
