"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.score = nn.Linear(8, 1)

    def forward(self, x):
        h = self.score(self.a(x))
        h = h - h.mean(-1, keepdim=True)  # finds: zero-gradient score.weight score.bias a.weight
        return self.head(x + h)
