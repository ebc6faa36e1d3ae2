"""gradcli run good.py

With an infinite limit clip_grad_norm_ only measures, so calling it after each micro-batch and
after the step changes nothing.
"""

import math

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


def grad_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm=math.inf).item()


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

partial_norms, applied_norms = [], []
for step in range(14):
    optimizer.zero_grad()
    for x in torch.randn(3, 12, 6):
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        (loss / 3).backward()
        partial_norms.append(grad_norm(model))
    optimizer.step()
    applied_norms.append(grad_norm(model))

print(f"final loss {loss.item():.4f}, last norm {applied_norms[-1]:.3f}")
