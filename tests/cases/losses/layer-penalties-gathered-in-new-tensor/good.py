"""gradcli check good.py:Model --verify --input 5x6 --target 5:int64:0..3 --loss good.py:loss"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)])

    def forward(self, x):
        penalties = []
        for layer in self.layers:
            x = layer(torch.tanh(x))
            w = layer.weight
            penalties.append((w @ w.t() - torch.eye(len(w))).pow(2).sum())
        ortho = torch.stack(penalties).mean()
        return {"logits": x, "ortho": ortho}


def loss(output, target):
    return F.cross_entropy(output["logits"], target) + 0.1 * output["ortho"]
