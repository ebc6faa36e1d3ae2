"""gradcli check good.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(10))
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        x = self.a(x)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)
