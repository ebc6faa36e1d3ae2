"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 12)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


frames = torch.randn(16, 1, 4) * torch.linspace(1.0, 0.4, 4).view(1, 4, 1)

model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for step in range(8):
    optimizer.zero_grad()
    loss = torch.zeros(())
    for t in range(3):
        error = F.mse_loss(model(frames[:, t]), frames[:, t + 1])
        loss = loss + error
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
