"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(5))
        self.side = nn.Linear(6, 1)

    def forward(self, x):
        x = x + self.side(x)
        return [head(x) for head in self.heads]


model = Model()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 1)
for step in range(12):
    opt.zero_grad()
    losses = [F.mse_loss(out, y) for out in model(x)]
    for loss in losses:
        loss.backward(retain_graph=True)
    opt.step()
