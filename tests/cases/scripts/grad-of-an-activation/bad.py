"""gradcli run bad.py"""

import torch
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
model = Net()
hidden = model.body(x)  # finds: non-leaf hidden
model.head(hidden).sum().backward()
print(hidden.grad is None)
