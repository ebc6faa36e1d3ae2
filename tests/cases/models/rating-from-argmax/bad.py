"""gradcli check bad.py:Model --verify --input 6x7 --target 6:int64:0..5 --loss bad.py:loss

The loss is computed on the argmax of the class scores, so it has no gradient at all.
"""

import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))

    def forward(self, x):
        return self.net(x).softmax(dim=-1)


def loss(output, target):
    stars = output.argmax(dim=-1).float()  # finds: non-differentiable net.0.weight net.0.bias
    return F.mse_loss(stars, target.float())
