"""gradcli check good.py:Model --verify --input 6x5"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(5))
        self.register_buffer("spread", torch.ones(5))
        self.encoder = nn.Linear(5, 8)
        self.value = nn.Linear(8, 1)

    def forward(self, obs):
        previous = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        self.center.lerp_(obs.mean(0), 0.01)
        self.spread.lerp_(obs.std(0), 0.01)
        torch.set_grad_enabled(previous)
        hidden = self.encoder((obs - self.center) / self.spread)
        return self.value(torch.tanh(hidden))
