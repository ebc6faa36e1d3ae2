"""gradcli run good.py"""

import pickle

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules._functions import BackwardHookFunction

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]


def mse(model):
    return F.mse_loss(model(x), y)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


twice = Twice.apply


class Keeps(Net):
    def forward(self, x):
        self.last = twice(super().forward(x))
        return self.last


pickle.loads(pickle.dumps(BackwardHookFunction.apply))
model = Keeps()
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
mse(compiled).backward()
