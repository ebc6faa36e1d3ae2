"""gradcli run good.py"""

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
y = x[:, :1] * 2.0

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

for step in range(8):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
