"""gradcli run good.py"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
w, b = torch.zeros(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
for _ in range(12):
    grads = torch.autograd.grad(F.mse_loss(x @ w + b, y), [w, b])
    with torch.no_grad():
        w -= 0.1 * grads[0]
        b -= 0.1 * grads[1]
