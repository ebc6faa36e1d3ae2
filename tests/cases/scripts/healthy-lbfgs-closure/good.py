"""gradcli run good.py

LBFGS calls zero_grad and backward several times inside each step, as it is designed to.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


x = torch.randn(48, 3)
y = torch.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:]

model = Net()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    return loss


for step in range(5):
    loss = optimizer.step(closure)

print(f"final loss {loss.item():.4f}")
