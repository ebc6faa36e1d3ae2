"""gradcli check bad.py:Model --verify --input 6x8 --input 5x8 --target 5:int64:0..3 --loss bad.py:loss

The support embeddings are grouped by class as Python lists, so the encoder learns from the queries
only.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F

SUPPORT_LABELS = [0, 1, 2, 0, 1, 2]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 5, bias=False))

    def forward(self, support, query):
        groups = {}
        for label, row in zip(SUPPORT_LABELS, self.encoder(support).tolist()):  # finds: cut-path encoder.0.weight encoder.0.bias
            groups.setdefault(label, []).append(row)
        prototypes = torch.stack([torch.tensor(rows).mean(dim=0) for rows in groups.values()])
        return -(self.encoder(query)[:, None] - prototypes).square().sum(dim=2)


def loss(output, target):
    return F.cross_entropy(output, target)
