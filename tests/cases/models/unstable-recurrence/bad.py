"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        nn.init.normal_(self.a.weight)

    def forward(self, x):
        for _ in range(30):
            x = self.a(x)  # finds: exploding a.weight
        return self.head(x)
