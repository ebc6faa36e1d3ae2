"""gradcli check good.py:Model --verify --input 2x4x3x3 --target 2x3x3x3:0..1 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.neck = nn.Conv2d(4, 12, 3, padding=1)
        self.predict = nn.Conv2d(12, 3, 1)

    def forward(self, x):
        raw = self.predict(F.silu(self.neck(x)))
        offset = torch.sigmoid(raw[:, :2])
        objectness = raw[:, 2:]
        return torch.cat([offset, objectness], dim=1).permute(0, 2, 3, 1)


def loss(output, target):
    present = (target[..., 2] > 0.5).to(output.dtype)
    position = F.mse_loss(output[..., :2], target[..., :2])
    return position + F.binary_cross_entropy_with_logits(output[..., 2], present)
