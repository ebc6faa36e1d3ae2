"""gradcli run good.py"""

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
    if config["max_grad_norm"]:
        nn.utils.clip_grad_norm_(policy.parameters(), config["max_grad_norm"])
    optimizer.step()

print(f"final loss {loss.item():.4f}")
