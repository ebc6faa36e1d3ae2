"""gradcli check good.py:Model --verify --input 2x1x6x6 --target 2x1x6x6 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


def dice(probs, truth, smooth=1.0):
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
