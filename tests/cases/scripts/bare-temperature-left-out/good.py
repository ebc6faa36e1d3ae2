"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
model = Net()
log_scale = torch.zeros((), requires_grad=True)
optimizer = torch.optim.SGD([*model.parameters(), log_scale], lr=0.1)
for _ in range(6):
    optimizer.zero_grad()
    F.mse_loss(model(x) * log_scale.exp(), y).backward()
    optimizer.step()
