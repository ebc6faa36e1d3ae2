"""gradcli check good.py:Model --input 4x50x8"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.start = nn.Parameter(torch.randn(1, 1, 8))
        self.rnn = nn.RNN(8, 8, batch_first=True)

    def forward(self, x):
        state = self.start.expand(1, 4, 8).contiguous()
        return self.head(self.rnn(self.a(x), state)[1][0])
