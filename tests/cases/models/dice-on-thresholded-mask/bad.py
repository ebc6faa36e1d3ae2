"""gradcli check bad.py:Model --verify --input 2x1x6x6 --target 2x1x6x6 --loss bad.py:loss

The Dice term compares the probabilities with a threshold first, so the mask head gets no gradient
while the area head does.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


def dice(probs, truth, cutoff=0.5, smooth=1.0):
    probs = (probs > cutoff).float().requires_grad_()  # finds: non-differentiable mask_head.weight mask_head.bias
    overlap = (probs * truth).sum()
    return 1 - (2 * overlap + smooth) / (probs.sum() + truth.sum() + smooth)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding=1)
        self.mask_head = nn.Conv2d(4, 1, 1)
        self.area_head = nn.Linear(4, 1)

    def forward(self, images):
        features = F.silu(self.stem(images))
        return {
            "mask": torch.sigmoid(self.mask_head(features)),
            "area": self.area_head(features.mean(dim=(2, 3))),
        }


def loss(output, target):
    truth = (target > 0).float()
    area = F.mse_loss(output["area"], truth.mean(dim=(2, 3)))
    return dice(output["mask"], truth) + 0.1 * area
