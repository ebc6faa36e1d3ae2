"""gradcli run bad.py

The threshold is meant for pixels up to 255, so the mask is always zero. It is found when the
batches are drawn before the loop; drawn inside it, the mask is taken for stochastic depth.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 2)
        self.bright = nn.Linear(6, 2)

    def forward(self, x):
        mask = (x.mean(1, keepdim=True) > 128).float()
        return self.fc(x) + mask * self.bright(x)  # finds: zero-gradient bright.weight bright.bias


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(12):
    x = torch.rand(16, 6)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :2]).backward()
    optimizer.step()
