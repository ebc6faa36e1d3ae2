"""gradcli check bad.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.score, self.norm = nn.Linear(8, 1, bias=False), nn.LayerNorm(1, elementwise_affine=False)

    def forward(self, x):
        h = self.norm(self.score(x))  # finds: zero-gradient score.weight
        return self.head(self.a(x) + h)
