"""gradcli check bad.py:Model --input 4x50x8"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.rnn = nn.RNN(8, 8, batch_first=True)

    def forward(self, x):
        context = self.a(x[:, 0])  # finds: vanishing a.weight
        _, last = self.rnn(x, context[None])
        return self.head(last[0])
