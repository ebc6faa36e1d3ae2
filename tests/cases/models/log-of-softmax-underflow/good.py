"""gradcli check good.py:Model --input 4x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        logits = self.a(x) * 400
        logs = logits.log_softmax(-1)
        return self.head(x).sum() + (logs * logs.exp()).sum()
