"""An encoder that never learns."""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(8, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        h = self.enc(x).detach()
        return self.head(h.relu())
