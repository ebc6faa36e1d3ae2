"""gradcli run good.py

Four backward passes add up on purpose before each step, and the gradients are zeroed in place
afterwards.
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


x = torch.randn(192, 6)
y = x[:, :3].argmax(dim=1)
accumulate = 4

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

for i, (xb, yb) in enumerate(zip(x.split(8), y.split(8))):
    loss = F.cross_entropy(model(xb), yb)
    (loss / accumulate).backward()
    if (i + 1) % accumulate == 0:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

print(f"final loss {loss.item():.4f}")
