"""gradcli run bad.py

The positions are rebuilt with torch.tensor inside the model, so the energy has no gradient by
them.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(3, 10), nn.Softplus(), nn.Linear(10, 1))

    def forward(self, positions):
        positions = torch.tensor(positions, dtype=torch.float32)  # finds: detached
        return self.mlp(positions).squeeze(-1)


model = Potential()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(12):
    pos = torch.randn(16, 3).requires_grad_()
    reference = pos.detach()
    energy = model(pos)
    forces = -torch.autograd.grad(energy, pos, torch.ones_like(energy), create_graph=True)[0]
    error = F.mse_loss(energy, 0.5 * reference.square().sum(1)) + F.mse_loss(forces, -reference)
    opt.zero_grad()
    error.backward()
    opt.step()
