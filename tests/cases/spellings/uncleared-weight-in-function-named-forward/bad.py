"""gradcli run bad.py

The gradient of `w` is never cleared. It is found if the function is named `predict`, or computes
`x * w`; the name and the operand order must not matter.
"""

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
    loss.backward()  # finds: stale-gradient w
    with torch.no_grad():
        w -= 0.05 * w.grad
        b -= 0.05 * b.grad
    b.grad.zero_()
