"""gradcli run good.py

Adam hands over to L-BFGS, whose closure runs many backward passes in a step.
"""

import torch
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 1))
grid = torch.linspace(0, 2, 24)[:, None]


def closure():
    net.zero_grad()
    t = grid.clone().requires_grad_(True)
    u = net(t)
    du = torch.autograd.grad(u.sum(), t, create_graph=True)[0]
    residual = (du + u).square().mean() + (u[0, 0] - 1) ** 2
    residual.backward()
    return residual


adam = torch.optim.Adam(net.parameters(), lr=0.02)
for _ in range(12):
    adam.step(closure)
lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")
for _ in range(4):
    lbfgs.step(closure)
