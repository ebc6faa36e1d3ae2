"""gradcli run bad.py

The gradients still carry the scaler's factor when they are clipped to 1, so after unscaling their
norm is 1/1024 and the model hardly learns.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(1, 4, 3, padding=1)
        self.mask = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        return self.mask(F.silu(self.down(x)))


model = Segmenter()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

for step in range(14):
    images = torch.randn(4, 1, 8, 8)
    masks = (images > 0).float()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(images)
    loss = F.binary_cross_entropy_with_logits(logits.float(), masks)
    optimizer.zero_grad(set_to_none=True)
    scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # finds: loop-order
    scaler.step(optimizer)
    scaler.update()

print(f"final loss {loss.item():.4f}")
