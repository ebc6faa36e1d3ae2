"""gradcli check good.py:Model --verify --input 2x3x6x6

Every in-place operation changes a tensor before anything has saved it for backward.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(6)
        self.conv2 = nn.Conv2d(6, 6, 3, padding=1)
        self.act = nn.ReLU(inplace=True)
        self.head = nn.Linear(6, 4)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.size(0)
        h = self.act(self.norm(self.conv1(x)))
        out = self.conv2(h)
        out += h
        out = self.act(out)
        logits = self.head(out.mean(dim=(2, 3)))
        logits.mul_(0.5)
        logits[:, 0] -= 1.0
        return logits
