"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(5, 16)
        self.price = nn.Linear(16, 1)

    def forward(self, x):
        return self.price(F.gelu(self.hidden(x))).squeeze(1)


x = torch.randn(96, 5)
y = 8 * x[:, 0] - 5 * x[:, 3] + 10

model = Regressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for epoch in range(3):
    for rows in torch.randperm(96).split(24):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x[rows]), y[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

print(f"final loss {loss.item():.4f}")
