"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(10))
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.01)

    def forward(self, x):
        x = self.a(x)  # finds: vanishing a.weight layers.0.weight layers.0.bias
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)
