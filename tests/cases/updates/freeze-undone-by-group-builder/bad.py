"""gradcli run --expect frozen=backbone.* bad.py

The backbone is frozen correctly, and then the loop that sorts parameters into decay groups makes
all of them trainable again.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.SiLU())
        self.boxes = nn.Linear(16, 4)

    def forward(self, x):
        return self.boxes(self.backbone(x))


model = Detector()
for name, param in model.named_parameters():
    if name.startswith("backbone."):
        param.requires_grad = False

weights, biases = [], []
for name, param in model.named_parameters():
    param.requires_grad = True
    (biases if name.endswith(".bias") else weights).append(param)

optimizer = torch.optim.SGD([{"params": weights, "weight_decay": 5e-4}, {"params": biases}], lr=0.1, momentum=0.9)

for step in range(10):
    x = torch.randn(16, 8)
    loss = F.smooth_l1_loss(model(x), x[:, :4])
    loss.backward()
    optimizer.step()  # finds: unintended-update backbone.0.weight backbone.0.bias
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
