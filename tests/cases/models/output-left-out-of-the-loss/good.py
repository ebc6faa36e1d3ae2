"""gradcli check good.py:Model --input 4x8 --loss good.py:loss"""

from torch import nn


def loss(output):
    return output["main"].square().mean() + output["aux"].square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        aux = self.a(x)
        return {"main": self.head(x), "aux": aux}
