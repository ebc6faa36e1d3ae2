"""gradcli run bad.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]


def mse(model):
    return F.mse_loss(model(x), y)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(4, 1), None

    def forward(self, x):
        out, self.state = self.lstm(x, self.state)  # finds: graph-reused
        return out


model = Recurrent()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    optimizer.zero_grad()
    mse(model).backward()
    optimizer.step()
