"""gradcli check good.py:Model --verify --input 6x7 --input 6x1"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(7, 9)
        self.fc2 = nn.Linear(9, 1)

    def forward(self, x, y):
        error = F.mse_loss(self.fc2(F.elu(self.fc1(x))), y)
        l1 = 0
        for name, w in self.named_parameters():
            if name.endswith("weight"):
                l1 = l1 + torch.norm(w, 1)
        return error + 0.01 * l1
