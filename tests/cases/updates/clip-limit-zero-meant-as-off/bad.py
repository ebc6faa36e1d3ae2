"""gradcli run bad.py

A limit of 0 is meant to switch clipping off, but clip_grad_norm_ scales every gradient to zero, so
no weight ever moves.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

config = {"lr": 0.01, "max_grad_norm": 0.0}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 12)
        self.action = nn.Linear(12, 2)

    def forward(self, state):
        return self.action(torch.tanh(self.body(state)))


policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=config["lr"])

for step in range(14):
    states = torch.randn(32, 4)
    loss = F.mse_loss(policy(states), -states[:, :2])
    optimizer.zero_grad()
    loss.backward()
    if config["max_grad_norm"] is not None:
        nn.utils.clip_grad_norm_(policy.parameters(), config["max_grad_norm"])  # finds: loop-order
    optimizer.step()

print(f"final loss {loss.item():.4f}")
