"""gradcli check good.py:Model --verify --input 6x8 --input 6x8 --target 6:int64:0..4 --loss good.py:loss"""

import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, view1, view2):
        z1, z2 = self.encoder(view1), self.encoder(view2)
        consistency = F.smooth_l1_loss(z1, z2)
        return self.head(z1 + z2), consistency


def loss(output, target):
    logits, consistency = output
    return F.cross_entropy(logits, target) + 2.0 * consistency
