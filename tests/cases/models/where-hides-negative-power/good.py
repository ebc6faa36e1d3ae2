"""gradcli check good.py:Model --verify --input 2x4x8x8"""

import torch
from torch import nn


def to_display(linear):
    low = 12.92 * linear
    high = 1.055 * linear.clamp(min=0.0031308).pow(1 / 2.4) - 0.055
    return torch.where(linear > 0.0031308, high, low)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.render = nn.Conv2d(4, 3, 3, padding=1)
        self.sharpen = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        image = to_display(self.render(x))
        return image + self.sharpen(image)
