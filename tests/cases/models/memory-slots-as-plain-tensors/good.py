"""gradcli check good.py:Model --verify --input 4x6"""

import torch
import torch.nn as nn


class Memory(nn.Module):
    def __init__(self, size, width):
        super().__init__()
        self.slots = nn.Parameter(torch.randn(size, width))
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
