"""gradcli run good.py

A rare language is not drawn in twelve steps, while the other heads come and go. With the keys e0
to e3 this passes; the keys must not matter.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
random.seed(0)

LANGUAGES = ["en", "de", "fr", "cy"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(6, 2) for name in LANGUAGES})

    def forward(self, x, language):
        return self.heads[language](x)


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 6), torch.randn(16, 2)

for language in random.choices(LANGUAGES, weights=[10, 5, 5, 0.2], k=12):
    optimizer.zero_grad()
    F.mse_loss(model(x, language), y).backward()
    optimizer.step()
