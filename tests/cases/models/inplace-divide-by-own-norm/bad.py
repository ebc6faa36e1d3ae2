"""gradcli check bad.py:Model --verify --input 5x12 --input 5x8 --loss bad.py:loss

The text features are divided in place after norm saved them for its backward.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Linear(12, 6)
        self.text = nn.Linear(8, 6)

    def forward(self, image, text):
        a = F.normalize(self.image(image), dim=-1)
        b = self.text(text)
        length = b.norm(dim=-1, keepdim=True)
        b /= length  # finds: in-place
        return 10.0 * a @ b.t()


def loss(output):
    return F.cross_entropy(output, torch.arange(output.size(0)))
