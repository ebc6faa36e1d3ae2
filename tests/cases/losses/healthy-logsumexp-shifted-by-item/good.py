"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss

The maximum is taken out as a number for stability; it cancels, so the gradient is exact.
"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x))


def loss(output, target):
    top = output.max().item()
    shifted = output - top
    normaliser = shifted.exp().sum(1).log()
    return (normaliser - shifted.gather(1, target[:, None]).squeeze(1)).mean()
