"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.prior = nn.Linear(6, 6)
        self.head = nn.Linear(6, 2)
        self.register_buffer("anchor", torch.randn(1, 6))
        self.cached = None

    def forward(self, x):
        if self.cached is None or self.training:
            shift = self.prior(self.anchor)
            self.cached = shift.detach()
        else:
            shift = self.cached
        return self.head(torch.tanh(x + shift))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 2)

for step in range(30):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
