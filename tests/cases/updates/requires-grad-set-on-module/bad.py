"""gradcli run bad.py

Setting requires_grad on a module only adds a plain attribute, so the classifier that should stay
fixed is trained.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(6, 12)
        self.classifier = nn.Linear(12, 3)

    def forward(self, x):
        return self.classifier(torch.tanh(self.features(x)))


model = Net()
model.classifier.requires_grad = False  # finds: unintended-update classifier.weight classifier.bias
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(10):
    x = torch.randn(32, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
