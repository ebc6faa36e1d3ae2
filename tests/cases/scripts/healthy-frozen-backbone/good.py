"""gradcli run good.py

The backbone is frozen on purpose and only the head is meant to learn.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.head(features)


x = torch.randn(48, 8)
y = x[:, :3].argmax(dim=1)

model = Probe()
model.backbone.requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

for step in range(8):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
