"""gradcli check bad.py:Model --verify --input 3x1x16

The filtered signal goes through numpy for the FFT and comes back without history, so the filters
never learn.
"""

import numpy as np
import torch
import torch.nn as nn


def log_spectrum(signal):
    samples = signal.detach().cpu().numpy()  # finds: detached filters.weight filters.bias
    magnitude = np.abs(np.fft.rfft(samples, axis=-1))
    return torch.from_numpy(np.log1p(magnitude)).to(signal.dtype)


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
