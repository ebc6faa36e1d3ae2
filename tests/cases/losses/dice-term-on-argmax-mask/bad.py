"""gradcli check bad.py:Model --verify --input 2x2x5x5 --target 2x5x5:int64:0..3 --loss bad.py:loss

The Dice term is computed on the argmax of the logits, so only cross-entropy trains the network.
"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))

    def forward(self, image):
        return self.net(image)


def dice(logits, labels):
    guess = F.one_hot(logits.argmax(dim=1), 3).float()  # finds: dead-term
    truth = F.one_hot(labels, 3).float()
    overlap = (guess * truth).sum((0, 1, 2))
    return 1 - ((2 * overlap + 1) / ((guess + truth).sum((0, 1, 2)) + 1)).mean()


def loss(output, target):
    return F.cross_entropy(output, target) + dice(output, target)
