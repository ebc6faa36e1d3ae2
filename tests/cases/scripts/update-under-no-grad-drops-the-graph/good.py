"""gradcli run good.py"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
w = torch.zeros(4, 1, requires_grad=True)
for _ in range(4):
    F.mse_loss(x @ w, y).backward()
    with torch.no_grad():
        w = w - 0.1 * w.grad
    w.requires_grad_()
