"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 2)
model(x).sum().backward()  # does it fit in memory?

for step in range(20):
    optimizer.zero_grad()
    features = model.encoder(x)
    F.mse_loss(model.head(features), y).backward()
    optimizer.step()
