"""gradcli check good.py:Model --verify --input 8x6 --target 8 --loss good.py:loss

The mean distance between two weighted samples pairs every prediction with every target on purpose.
Written `mass @ gaps @ mass`, it passes.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1)

    def forward(self, x):
        return self.fc(x)


def loss(output, target):
    gaps = (output - target).abs()
    mass = torch.full((8,), 1 / 8)
    return mass @ gaps @ mass
