"""gradcli run good.py

Each task deliberately starts with a fresh Adam, which then keeps its state for all of that task's
steps.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


def learn_task(model, shift):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(5):
        x = torch.randn(32, 6) + shift
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


model = Net()
losses = [learn_task(model, shift) for shift in (0.0, 0.3, -0.3, 0.6, -0.6, 0.0)]

print(f"final loss {losses[-1]:.4f}")
