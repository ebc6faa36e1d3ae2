"""The tutorial's classifier, which has three bugs. It should reach over 90% on three spirals."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
labels = torch.randint(3, (3000,))
radius = torch.rand(3000)
angle = 4 * radius + 2.1 * labels + 0.2 * torch.randn(3000)
points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(2, 32)
        self.blocks = [nn.Linear(32, 32) for _ in range(2)]
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.blocks:
            x = block(x).relu()
        return self.head(self.dropout(x)).softmax(dim=1)


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for _ in range(4):
    for x, y in zip(points[:2560].split(64), labels[:2560].split(64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        correct = model(points[2560:]).argmax(dim=1) == labels[2560:]
print(f"validation accuracy: {correct.float().mean():.0%}")
