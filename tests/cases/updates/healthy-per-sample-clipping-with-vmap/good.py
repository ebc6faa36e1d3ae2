"""gradcli run good.py

Per-sample gradients come from torch.func, are clipped by hand and assigned; backward is never
called.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.encoder(x)))


def batch(n=16):
    x = torch.randn(n, 6)
    return x, x[:, :3].argmax(1)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.3)


def one(weights, x, y):
    return F.cross_entropy(torch.func.functional_call(model, weights, (x[None],)), y[None])


for _ in range(12):
    x, y = batch(8)
    weights = {k: v.detach() for k, v in model.named_parameters()}
    grads = torch.func.vmap(torch.func.grad(one), in_dims=(None, 0, 0))(weights, x, y)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    factor = (1.0 / norms).clamp(max=1.0)
    for name, p in model.named_parameters():
        p.grad = (torch.einsum("b,b...->...", factor, grads[name]) + 0.05 * torch.randn_like(p)) / len(x)
    opt.step()
