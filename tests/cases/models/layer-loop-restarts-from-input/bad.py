"""gradcli check bad.py:Model --verify --input 2x5:int64:0..10

Every layer is fed the embeddings instead of the previous layer's output, so only the last layer's
result is kept.
"""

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
            hidden = layer(embedded)  # finds: dead-end layers.0.0.weight layers.0.0.bias
        return self.classify(hidden.mean(dim=1))
