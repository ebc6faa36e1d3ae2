"""gradcli run bad.py

Validation switches gradients off globally and never back on, so the second epoch's loss has no
graph.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


def accuracy(model, x, y):
    model.eval()
    torch.set_grad_enabled(False)  # finds: no-grad body.weight body.bias
    correct = model(x).argmax(dim=1) == y
    model.train()
    return correct.float().mean().item()


x = torch.randn(64, 6)
y = (x[:, 0] > 0).long()

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for epoch in range(3):
    for xb, yb in zip(x[:48].split(16), y[:48].split(16)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(xb), yb)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} accuracy {accuracy(model, x[48:], y[48:]):.2f}")

print(f"final loss {loss.item():.4f}")
