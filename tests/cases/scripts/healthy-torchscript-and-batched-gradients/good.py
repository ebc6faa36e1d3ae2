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


model = Net()


def slope(x: torch.Tensor):
    return torch.autograd.grad([x.sin().sum()], [x])[0]


if hasattr(torch.jit, "script"):
    print(len(list(torch.jit.trace(model, x).inlined_graph.nodes())))
    print(torch.jit.script(slope)(x.clone().requires_grad_()).sum().item())
print(torch.autograd.functional.jacobian(model, x, vectorize=True).sum().item())
print(torch.func.vjp(model, x)[1](y)[0].sum().item())
mse(model).backward()
