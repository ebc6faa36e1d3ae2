"""gradcli run bad.py

The slow optimizer was given the whole model, not the backbone, so both optimizers step the head
with the one gradient.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.backbone(x)))


model = Net()
backbone_opt = torch.optim.SGD(model.parameters(), lr=0.05)
head_opt = torch.optim.SGD(model.head.parameters(), lr=0.1)

for step in range(10):
    x = torch.randn(32, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    model.zero_grad()
    loss.backward()
    backbone_opt.step()
    head_opt.step()  # finds: stale-gradient head.weight head.bias

print(f"final loss {loss.item():.4f}")
