"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Helper:
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.helper = Helper()  # finds: unregistered helper.fc.weight

    def forward(self, x):
        return self.head(self.helper.fc(self.a(x)))
