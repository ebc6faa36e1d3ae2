"""gradcli check bad.py:Model --verify --input 6x8 --target 6x2 --loss bad.py:loss

With preserve_rng_state=False the recomputation draws another dropout mask, so the gradient belongs
to a different loss.
"""

import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 8))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = self.embed(x)
        h = h + checkpoint(self.block, h, use_reentrant=False, preserve_rng_state=False)  # finds: wrong-backward block.0.weight
        return self.head(h)


def loss(output, target):
    return F.mse_loss(output, target)
