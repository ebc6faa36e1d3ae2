"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.down = nn.Linear(8, 2, bias=False)
        self.up = nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


model = Adapted()
adapter_params = list(filter(lambda p: p.requires_grad, model.parameters()))
optimizer = torch.optim.AdamW(adapter_params, lr=0.01)

for step in range(12):
    x = torch.randn(16, 8)
    loss = F.mse_loss(model(x), 6 * x.flip(1))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(adapter_params, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
