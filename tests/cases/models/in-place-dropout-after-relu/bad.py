"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.drop = nn.Dropout(0.5, inplace=True)

    def forward(self, x):
        h = self.a(x).relu()
        h = self.drop(h)  # finds: in-place
        return self.head(h)
