"""gradcli check bad.py:Model --verify --input 4x10

A final round() wraps the straight-through estimator, and its derivative is zero, so the encoder's
gradient is all zeros.
"""

import torch
import torch.nn as nn


def quantize(code, levels=15):
    scaled = torch.sigmoid(code) * levels
    snapped = scaled + (scaled.round() - scaled).detach()
    return torch.round(snapped) / levels  # finds: zero-gradient analysis.0.weight analysis.0.bias


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.analysis = nn.Sequential(nn.Linear(10, 8), nn.GELU(), nn.Linear(8, 4))
        self.synthesis = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 10))

    def forward(self, x):
        return self.synthesis(quantize(self.analysis(x)))
