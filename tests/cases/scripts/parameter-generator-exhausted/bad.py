"""gradcli run bad.py

Counting the body's parameters uses up their generator, so their parameter group is silently empty.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


x = torch.randn(48, 8)
y = x[:, :3].argmax(dim=1)

model = Net()
body_params = model.body.parameters()
print("body size:", sum(p.numel() for p in body_params))
groups = [{"params": body_params, "lr": 0.005}, {"params": model.head.parameters()}]
optimizer = torch.optim.AdamW(groups, lr=0.02)  # finds: not-in-optimizer body.weight body.bias

for step in range(8):
    model.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
