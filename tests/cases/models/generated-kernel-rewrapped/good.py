"""gradcli check good.py:Model --verify --input 3x5x4"""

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
            weight = self.evolve(weight, weight)
            states.append(torch.tanh(nodes @ weight))
        return self.readout(torch.stack(states).mean(0))
