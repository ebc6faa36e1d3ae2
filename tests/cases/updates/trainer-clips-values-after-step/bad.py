"""gradcli run bad.py

The values are clipped after the update has already used them.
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


class Trainer:
    def __init__(self, model):
        self.model = model
        self.opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    def fit_batch(self, x, y):
        self.model.zero_grad()
        F.cross_entropy(self.model(x), y).backward()
        self.opt.step()
        nn.utils.clip_grad_value_(self.model.parameters(), clip_value=0.05)  # finds: loop-order


trainer = Trainer(Net())
for _ in range(15):
    trainer.fit_batch(*batch())
