"""gradcli check good.py:Model --verify --input 3x1x16"""

import torch
import torch.nn as nn


def log_spectrum(signal):
    magnitude = torch.fft.rfft(signal, dim=-1).abs()
    return torch.log1p(magnitude)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 2, 5, padding=2)
        self.classifier = nn.Linear(2 * 9, 4)
        self.peak = 0.0

    def forward(self, wave):
        bands = self.filters(wave)
        self.peak = max(self.peak, bands.detach().abs().max().item())
        features = log_spectrum(bands)
        return self.classifier(features.flatten(1))
