"""gradcli run bad.py

The rate is decayed by building a new optimizer on every iteration, so momentum never builds up.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.encoder(x)))


def batch(n=16):
    x = torch.randn(n, 6)
    return x, x[:, :3].argmax(1)


def make_optimizer(net, lr):
    return torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9, nesterov=True)  # finds: loop-order


net = Net()
for it in range(20):
    optim = make_optimizer(net, 0.1 * 0.98**it)
    inputs, labels = batch()
    optim.zero_grad()
    F.cross_entropy(net(inputs), labels).backward()
    optim.step()
