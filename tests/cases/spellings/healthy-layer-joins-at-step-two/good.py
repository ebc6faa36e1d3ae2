"""gradcli check good.py:Model --verify --steps 4 --input 16x6

The refiner joins after two warm-up steps and trains from then on. `run` passes this model; `check
--steps` must too.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 6)
        self.refiner = nn.Linear(6, 6)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        h = self.body(x)
        if self.calls >= 2:
            h = h + self.refiner(torch.tanh(h))
        self.calls += 1
        return h
