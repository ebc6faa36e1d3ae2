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


def mse(model):
    return F.mse_loss(model(x), y)


def main():
    model = Net()
    model.body.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for step in range(210):
        if step == 200:
            model.body.requires_grad_(True)
            optimizer.add_param_group({"params": model.body.parameters()})
        model.zero_grad()
        mse(model).backward()
        optimizer.step()


main()
