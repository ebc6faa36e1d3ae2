"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.requires_grad_(False)  # finds: frozen a.weight head.bias

    def forward(self, x):
        return self.head(self.a(x))
