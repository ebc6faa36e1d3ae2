"""gradcli run good.py

A sharpness-aware optimizer climbs, recomputes through a closure, comes back and steps its base
once.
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


class SAM(torch.optim.Optimizer):
    def __init__(self, params, rho, **options):
        super().__init__(params, dict(rho=rho))
        self.base = torch.optim.SGD(self.param_groups, **options)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        saved = [p.data.clone() for p in group["params"]]
        for p in group["params"]:
            p.add_(p.grad * group["rho"] / (norm + 1e-12))
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p, old in zip(group["params"], saved):
            p.data = old
        self.base.step()


model = Net()
opt = SAM(model.parameters(), rho=0.05, lr=0.1, momentum=0.9)
for _ in range(12):
    x, y = batch()

    def closure():
        F.cross_entropy(model(x), y).backward()

    closure()
    opt.step(closure)
    opt.zero_grad()
