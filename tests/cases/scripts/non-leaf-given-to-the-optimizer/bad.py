"""gradcli run bad.py"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
w = torch.ones(4, 1, requires_grad=True).double()  # finds: non-leaf w
optimizer = torch.optim.SGD([w], lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    F.mse_loss(x.double() @ w, y.double()).backward()
    optimizer.step()
