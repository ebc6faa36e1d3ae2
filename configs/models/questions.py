"""The code behind docs/questions.md."""

import torch
from torch import nn


def f(a, b):
    return 2 * a**3 - b**2


def add(s, m):
    return s + m


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 16)

    def forward(self, x):
        state = None
        us, vs, ws = [], [], []
        for t in range(x.size(1)):
            state = self.cell(x[:, t], state)
            u = state[0]
            v = 2 * u
            w = 0.9 * v
            us.append(u)
            vs.append(v)
            ws.append(w)
        return torch.stack(us, 1), torch.stack(vs, 1), torch.stack(ws, 1)


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.tensor(1.5))
        self.b = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        wave = torch.cos(self.a * x)
        shifted = wave - self.b
        return shifted**2
