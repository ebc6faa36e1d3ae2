"""gradcli run bad.py

The loop detaches the encoder in every step. One trial backward before the loop must not turn that
into a fault of `zero_grad`, which is in the right place.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 2)

for step in range(20):
    optimizer.zero_grad()
    features = model.encoder(x).detach()  # finds: detached encoder.weight encoder.bias
    F.mse_loss(model.head(features), y).backward()
    optimizer.step()
