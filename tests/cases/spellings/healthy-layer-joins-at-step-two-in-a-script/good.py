"""gradcli run good.py

The auxiliary head is in the optimizer from the start and is first used in step 2, after which it
trains.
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
        self.rebuild = nn.Linear(12, 6)

    def forward(self, x, y, auxiliary):
        hidden = torch.tanh(self.body(x))
        loss = F.cross_entropy(self.head(hidden), y)
        if auxiliary:
            loss = loss + 0.2 * F.mse_loss(self.rebuild(hidden), x)
        return loss


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for step in range(14):
    x = torch.randn(32, 6)
    loss = model(x, x[:, :3].argmax(1), auxiliary=step >= 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
