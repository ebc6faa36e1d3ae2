"""gradcli check good.py:Model --verify --input 2x5:int64:0..10"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
        self.classify = nn.Linear(8, 2)

    def forward(self, tokens):
        embedded = self.embed(tokens)
        hidden = embedded
        for layer in self.layers:
            hidden = layer(hidden)
        return self.classify(hidden.mean(dim=1))
