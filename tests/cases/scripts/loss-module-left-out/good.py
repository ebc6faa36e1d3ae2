"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


class IdentityLoss(nn.Module):
    def __init__(self, identities):
        super().__init__()
        self.classifier = nn.Linear(4, identities)

    def forward(self, embedding, label):
        return F.cross_entropy(self.classifier(embedding), label)


x = torch.randn(50, 8)
y = x[:, :5].argmax(dim=1)

model = Embedder()
criterion = IdentityLoss(5)
optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.02)

for step in range(8):
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
