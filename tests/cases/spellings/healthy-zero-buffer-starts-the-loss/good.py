"""gradcli run good.py

The buffer is a constant zero that is only added to the loss. It requires a gradient so that an
empty sum has a graph; learning it would drive the loss to minus infinity.
"""

import torch
import torch.nn as nn


class Bottleneck(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty
        self.proj = nn.Linear(4, 4)
        self.register_buffer("nothing", torch.zeros(()), persistent=False)

    def forward(self, x):
        h = self.proj(x)
        extra = self.nothing.requires_grad_()  # so that backward works with no penalty too
        if self.penalty:
            extra = extra + self.penalty * h.square().mean()
        return h, extra


torch.manual_seed(0)
model = Bottleneck(0.1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(6):
    x = torch.randn(8, 4)
    h, extra = model(x)
    optimizer.zero_grad()
    (nn.functional.mse_loss(h, x) + extra).backward()
    optimizer.step()
