"""gradcli check good.py:Model --verify --input 8x6"""

import torch
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1)
        self.log_var = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        error = (self.fc(x) - x[:, :1]).pow(2).mean()
        return (error * torch.exp(-self.log_var) + self.log_var).sum()
