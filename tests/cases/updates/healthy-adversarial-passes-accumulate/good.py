"""gradcli run good.py

Three ascent passes on the perturbation add up the model's gradient, which is clipped and stepped
once.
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
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(10):
    x, y = batch()
    delta = torch.zeros_like(x).uniform_(-0.05, 0.05)
    for _ in range(3):
        delta.requires_grad_()
        (F.cross_entropy(model(x + delta), y) / 3).backward()
        delta = (delta + 0.03 * delta.grad.sign()).clamp(-0.1, 0.1).detach()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    model.zero_grad()
