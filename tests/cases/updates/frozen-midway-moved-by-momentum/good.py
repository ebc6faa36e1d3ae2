"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.encoder(x)))


def freeze(module):
    for param in module.parameters():
        param.requires_grad = False
        param.grad = None


model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.05)

for epoch in range(3):
    if epoch == 1:
        freeze(model.encoder)
    for batch in range(6):
        x = torch.randn(32, 6)
        optimizer.zero_grad(set_to_none=False)
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()

print(f"final loss {loss.item():.4f}")
