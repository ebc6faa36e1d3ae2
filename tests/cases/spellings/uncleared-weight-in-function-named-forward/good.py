"""gradcli run good.py"""

import torch

torch.manual_seed(0)

x = torch.linspace(-1, 1, 16)
y = 2 * x + 1
w = torch.tensor(0.5, requires_grad=True)
b = torch.tensor(0.0, requires_grad=True)


def forward(x):
    return w * x + b


for step in range(12):
    loss = (forward(x) - y).pow(2).mean()
    loss.backward()
    with torch.no_grad():
        w -= 0.05 * w.grad
        b -= 0.05 * b.grad
    w.grad.zero_()
    b.grad.zero_()
