"""gradcli run good.py

Each parameter has its own optimizer, stepped and cleared from a hook as soon as its gradient is
ready.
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


model = Net()
optimizers = {p: torch.optim.Adam([p], lr=0.01) for p in model.parameters()}


def apply(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in model.parameters():
    p.register_post_accumulate_grad_hook(apply)
for _ in range(14):
    x, y = batch()
    F.cross_entropy(model(x), y).backward()
