"""gradcli run bad.py"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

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
prune.l1_unstructured(model.body, "weight", 0.25)
model.head.register_forward_hook(lambda module, args, out: out * 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    hidden = model.body(x)
    out = model.head.forward(hidden)  # finds: hook-bypassed
    F.mse_loss(out, y).backward()
    optimizer.step()
