"""gradcli run good.py"""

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
        return self.head(F.gelu(self.body(x)))


def train_epoch(model, optimizer, batches):
    loss_sum = torch.tensor(0.0)
    for x in batches:
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        loss_sum += loss.detach()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss_sum.item() / len(batches)


model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
mean_loss = train_epoch(model, optimizer, torch.randn(60, 16, 6))

print(f"mean loss {mean_loss:.4f}")
