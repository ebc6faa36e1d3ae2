"""gradcli check bad.py:Model --verify --input 2x3x8x8 --input 2x3x8x8

no_grad covers the features of the restored image as well as those of the clean one, so only the
pixel term trains the network.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F

PERCEPTUAL_WEIGHT = 10.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.restore = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.GELU(), nn.Conv2d(6, 3, 3, padding=1))
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Conv2d(8, 8, 3))
        self.features.requires_grad_(False)

    def forward(self, noisy, clean):
        restored = noisy + self.restore(noisy)
        with torch.no_grad():  # finds: dead-term
            wanted = self.features(clean)
            found = self.features(restored)
        pixel = F.mse_loss(restored, clean)
        perceptual = F.mse_loss(found, wanted)
        return pixel + PERCEPTUAL_WEIGHT * perceptual
