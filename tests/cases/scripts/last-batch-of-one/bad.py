"""gradcli run bad.py

The fifth batch holds one sample, whose standard deviation is NaN, and that step ruins every
weight.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


states = torch.randn(65, 4)
actions = torch.randint(0, 3, (65,))
returns = torch.randn(65)
loader = DataLoader(TensorDataset(states, actions, returns), batch_size=16)

policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

for epoch in range(2):
    for state, action, ret in loader:
        advantage = (ret - ret.mean()) / (ret.std() + 1e-8)  # finds: non-finite body.weight body.bias @4
        nll = F.cross_entropy(policy(state), action, reduction="none")
        loss = (nll * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(f"final loss {loss.item():.4f}")
