"""gradcli run bad.py

In bfloat16 an update of 0.001 is too small to move a weight of 1.0, so the norm's scale never
changes while the other layers learn.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, 32, bias=False)
        self.norm = nn.RMSNorm(32)
        self.head = nn.Linear(32, 4, bias=False)

    def forward(self, x):
        return self.head(self.norm(F.silu(self.body(x))))


dtype = torch.bfloat16
x = torch.randn(32, 16)
y = x[:, :4].argmax(dim=1)

model = Net().to(dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)  # finds: no-update norm.weight

for step in range(10):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.to(dtype)).float(), y)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
