"""gradcli run bad.py

The penalty is computed once before the loop, so the second step tries to backpropagate through its
freed graph.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


x = torch.randn(32, 6)
y = x[:, :1] - x[:, 3:4]

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
penalty = model.body.weight.abs().sum()  # finds: graph-reused

for step in range(8):
    optimizer.zero_grad()
    error = F.mse_loss(model(x), y)
    loss = error + 1e-3 * penalty
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
