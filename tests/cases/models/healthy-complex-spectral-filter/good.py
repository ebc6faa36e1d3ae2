"""gradcli check good.py:Model --verify --input 2x16x1

The complex filter is written into a zero spectrum in place, which autograd tracks, so it gets a
complex gradient.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = 4
        self.lift = nn.Linear(1, 3)
        self.filter = nn.Parameter(torch.randn(self.modes, 3, 3, dtype=torch.cfloat) / 3)
        self.project = nn.Linear(3, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft(self.lift(x), dim=1)
        kept = torch.zeros_like(spectrum)
        kept[:, : self.modes] = torch.einsum("bmi,mio->bmo", spectrum[:, : self.modes], self.filter)
        return self.project(F.gelu(torch.fft.irfft(kept, n=x.size(1), dim=1)))
