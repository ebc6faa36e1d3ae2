"""gradcli check good.py:Model --verify --input 2x1x6x6"""

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3)
        self.classes = 4
        self.fc = nn.Linear(3 * 2 * 2, self.classes)

    def forward(self, images):
        x = F.avg_pool2d(F.elu(self.conv(images)), 2).flatten(1)
        return self.fc(x)
