"""gradcli check bad.py:Model --input 4x8"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        choice = torch.distributions.Categorical(logits=self.a(x))
        z = F.one_hot(choice.sample(), 8).float()  # finds: non-differentiable a.weight
        return self.head(z)
