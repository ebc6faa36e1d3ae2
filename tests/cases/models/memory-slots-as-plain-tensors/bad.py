"""gradcli check bad.py:Model --verify --input 4x6

The memory is a plain tensor with requires_grad=True, so it gets a gradient but is not among the
model's parameters.
"""

import torch
import torch.nn as nn


class Memory(nn.Module):
    def __init__(self, size, width):
        super().__init__()
        self.slots = torch.randn(size, width, requires_grad=True)  # finds: unregistered memory.slots
        self.temperature = torch.tensor(width**0.5)

    def forward(self, query):
        weights = (query @ self.slots.T / self.temperature).softmax(dim=-1)
        return weights @ self.slots


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 4)
        self.memory = Memory(5, 4)
        self.decode = nn.Linear(4, 6)

    def forward(self, x):
        return self.decode(self.memory(self.encode(x)))
