"""gradcli check good.py:Model --input 4x8"""

from torch import nn


def keep(module, args, output):
    module.seen = output.detach()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.a.register_forward_hook(keep)

    def forward(self, x):
        return self.head(self.a(x))
