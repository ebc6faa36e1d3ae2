"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16)  # finds: unused layer.linear1.weight
        self.stack = nn.TransformerEncoder(self.layer, 2)

    def forward(self, x):
        return self.head(self.stack(self.a(x)))
