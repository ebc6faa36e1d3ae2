"""gradcli run bad.py

Scaling the initial weight makes it a non-leaf tensor, so its .grad is None when the update reads
it.
"""

import torch

torch.manual_seed(0)

x = torch.randn(32, 4)
y = x @ torch.tensor([1.0, -2.0, 0.5, 0.0]) + 0.3

weight = torch.randn(4, requires_grad=True) * 0.1  # finds: non-leaf
bias = torch.zeros((), requires_grad=True)

for step in range(10):
    loss = (x @ weight + bias - y).pow(2).mean()
    loss.backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
        bias -= 0.1 * bias.grad
    weight.grad = bias.grad = None

print(f"final loss {loss.item():.4f}")
