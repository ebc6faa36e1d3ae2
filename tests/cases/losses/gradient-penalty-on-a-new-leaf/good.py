"""gradcli run good.py

A gradient penalty needs a new leaf, made from what the generator gave.
"""

import torch
from torch import nn
from torch.autograd import Variable, grad

torch.manual_seed(0)
G = nn.Linear(4, 4)
D = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
og = torch.optim.Adam(G.parameters())
od = torch.optim.Adam(D.parameters())
for i in range(5):
    real = torch.randn(8, 4)
    od.zero_grad()
    fake = G(torch.randn(8, 4))
    a = torch.rand(8, 1)
    mid = Variable(a * real + (1 - a) * fake, requires_grad=True)
    (g,) = grad(D(mid).sum(), mid, create_graph=True)
    (D(fake).mean() - D(real).mean() + ((g.norm(dim=1) - 1) ** 2).mean()).backward()
    od.step()
    og.zero_grad()
    (-D(G(torch.randn(8, 4))).mean()).backward()
    og.step()
