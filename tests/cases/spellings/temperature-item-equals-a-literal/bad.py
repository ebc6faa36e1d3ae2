"""gradcli check bad.py:Model --verify --input 16x6

`.item()` cuts the temperature off. With `dim=-1` it is `detached`; with `dim=1` its value, 1.0,
equals a literal, and the report claims that it never reaches the loss.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        temperature = self.temperature.item()  # finds: detached temperature
        return F.log_softmax(self.fc(x) / temperature, dim=1)
