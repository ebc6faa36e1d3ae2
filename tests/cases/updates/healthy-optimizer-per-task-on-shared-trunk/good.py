"""gradcli run good.py

Each task's optimizer holds the trunk and its own head, and clears them before its own backward.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk = nn.Sequential(nn.Linear(6, 10), nn.Tanh())
heads = nn.ModuleDict({name: nn.Linear(10, 1) for name in ("age", "height", "mass")})
optimizers = {name: torch.optim.Adam([*trunk.parameters(), *head.parameters()], lr=0.01) for name, head in heads.items()}
for _ in range(8):
    for column, (name, opt) in enumerate(optimizers.items()):
        x = torch.randn(12, 6)
        opt.zero_grad()
        F.mse_loss(heads[name](trunk(x)).squeeze(1), x[:, column]).backward()
        opt.step()
