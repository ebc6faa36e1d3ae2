"""gradcli run good.py

The teacher has no gradients and is moved by a moving average, on purpose.
"""

import copy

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


student = Net()
teacher = copy.deepcopy(student).requires_grad_(False)
opt = torch.optim.AdamW(student.parameters(), lr=0.01)
for _ in range(20):
    x, y = batch()
    logits = student(x + 0.1 * torch.randn_like(x))
    total = F.cross_entropy(logits, y) + 0.5 * F.mse_loss(logits, teacher(x))
    opt.zero_grad()
    total.backward()
    opt.step()
    for t, s in zip(teacher.parameters(), student.parameters()):
        t.data.mul_(0.9).add_(s.data, alpha=0.1)
