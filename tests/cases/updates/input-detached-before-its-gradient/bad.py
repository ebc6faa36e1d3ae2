"""gradcli run bad.py

The tensor that autograd.grad is asked about is detached inside the model; torch only says that it
was not used.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))

    def forward(self, t):
        scaled = 2 * t.detach() - 1  # finds: detached
        return self.net(scaled)


model = Field()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(12):
    t = torch.rand(32, 1, requires_grad=True)
    u = model(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    loss = F.mse_loss(slope, -u) + (model(torch.zeros(1, 1)) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
