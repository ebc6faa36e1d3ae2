"""gradcli run good.py

Both layers get gradients and are updated by hand. With `use_reentrant=False` this passes.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

stem, head = nn.Linear(6, 6), nn.Linear(6, 2)
parameters = [*stem.parameters(), *head.parameters()]
x, y = torch.randn(16, 6), torch.randn(16, 2)

for step in range(12):
    output = checkpoint(head, stem(x), use_reentrant=True)
    F.mse_loss(output, y).backward()
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
