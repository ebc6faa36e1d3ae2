"""gradcli run bad.py

scaler.step has already stepped the optimizer, so the plain step after it applies the same gradient
a second time.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 6)
        self.decode = nn.Linear(6, 10)

    def forward(self, x):
        return self.decode(torch.tanh(self.encode(x)))


model = Denoiser()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")

for step in range(10):
    clean = torch.randn(16, 10)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.mse_loss(model(clean + 0.1 * torch.randn(16, 10)), clean)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.step()  # finds: stale-gradient encode.weight encode.bias

print(f"final loss {loss.item():.4f}")
