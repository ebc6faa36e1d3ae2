"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.extra = nn.Sequential(  # finds: unused extra.0.weight extra.1.weight
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        )

    def forward(self, x):
        return self.head(self.a(x))
