"""gradcli check good.py:Model --verify --input 16x6"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)
        self.aux = nn.Linear(6, 1)
        self.history = []
        self.gain = 0.3

    def forward(self, x):
        side = self.aux(x)
        value = side.mean().item()
        self.history.append(value)
        value = self.gain
        return self.fc(x) * value + side
