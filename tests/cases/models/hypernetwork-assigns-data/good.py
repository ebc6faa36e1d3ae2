"""gradcli check good.py:Model --verify --input 4x6 --input 3"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hyper = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2 * 6))
        self.task_bias = nn.Parameter(torch.zeros(2))

    def forward(self, x, task_code):
        generated = self.hyper(task_code).view(2, 6)
        return F.linear(x, generated, self.task_bias)
