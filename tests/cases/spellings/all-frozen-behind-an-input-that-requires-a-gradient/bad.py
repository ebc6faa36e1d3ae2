"""gradcli run bad.py

Backward runs, because the input requires a gradient, and nothing trains.
"""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model.requires_grad_(False)  # finds: frozen weight
for step in range(12):
    x = torch.randn(4, 8).requires_grad_()
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
