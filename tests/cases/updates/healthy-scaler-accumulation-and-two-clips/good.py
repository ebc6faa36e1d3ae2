"""gradcli run good.py

Gradients are unscaled once per update and only then clipped, by value and by norm; the scaler
skips the first updates while it finds its scale.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)

for index in range(40):
    x = torch.randn(16, 6)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    scaler.scale(loss / 2).backward()
    if index % 2 == 1:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
