"""gradcli check bad.py:Model --verify --input 16x6

The auxiliary head is only logged. Its number shares a variable name with an unrelated factor,
which must not make it a cut on the way to the loss.
"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)
        self.aux = nn.Linear(6, 1)
        self.history = []
        self.gain = 0.3

    def forward(self, x):
        side = self.aux(x)  # finds: dead-end aux.weight aux.bias
        logged = side.mean().item()
        self.history.append(logged)
        value = self.gain
        return self.fc(x) * value
