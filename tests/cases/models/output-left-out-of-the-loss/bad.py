"""gradcli check bad.py:Model --input 4x8 --loss bad.py:loss"""

from torch import nn


def loss(output):
    return output["main"].square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        aux = self.a(x)  # finds: dead-end a.weight
        return {"main": self.head(x), "aux": aux}
