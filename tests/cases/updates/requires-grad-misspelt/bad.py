"""gradcli run bad.py

require_grad is a new attribute that torch never reads, so the feature layers pass the filter and
are trained.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.ReLU())
        self.classifier = nn.Linear(6, 2)

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


model = Net()
for param in model.features.parameters():
    param.require_grad = False  # finds: unintended-update features.0.weight features.0.bias

optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

for step in range(10):
    labels = torch.randint(0, 2, (8,))
    images = torch.randn(8, 3, 8, 8) + labels.view(8, 1, 1, 1)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()

print(f"final loss {loss.item():.4f}")
