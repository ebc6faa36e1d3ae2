"""gradcli check good.py:Model --verify --input 2x2x5x5 --target 2x5x5:int64:0..3 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))

    def forward(self, image):
        return self.net(image)


def dice(logits, labels):
    guess = logits.softmax(dim=1).permute(0, 2, 3, 1)
    truth = F.one_hot(labels, 3).float()
    overlap = (guess * truth).sum((0, 1, 2))
    return 1 - ((2 * overlap + 1) / ((guess + truth).sum((0, 1, 2)) + 1)).mean()


def loss(output, target):
    return F.cross_entropy(output, target) + dice(output, target)
