"""gradcli run good.py

Layers are unfrozen from the top and added to the optimizer as they are.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
model.requires_grad_(False)
waiting = [model[0], model[2]]
opt = torch.optim.AdamW(model[4].requires_grad_(True).parameters(), lr=0.01)
for step in range(30):
    if step in (10, 20):
        layer = waiting.pop().requires_grad_(True)
        opt.add_param_group({"params": layer.parameters(), "lr": 0.003})
    x = torch.randn(16, 6)
    opt.zero_grad()
    F.mse_loss(model(x), x[:, :2]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
