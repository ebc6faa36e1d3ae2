"""gradcli check bad.py:Model --verify --input 4x10 --input 4x6:int64:0..20 --loss bad.py:loss

The trainable text projection is indented into the no_grad block that was meant only for the frozen
word vectors.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_net = nn.Sequential(nn.Linear(10, 12), nn.GELU(), nn.Linear(12, 5))
        self.words = nn.Embedding(20, 8).requires_grad_(False)
        self.text_proj = nn.Linear(8, 5)

    def encode_text(self, tokens):
        with torch.no_grad():  # finds: no-grad text_proj.weight text_proj.bias
            pooled = self.words(tokens).mean(dim=1)
            text = self.text_proj(pooled)
        return F.normalize(text, dim=-1)

    def forward(self, images, tokens):
        image = F.normalize(self.image_net(images), dim=-1)
        return image @ self.encode_text(tokens).T / 0.1


def loss(output):
    labels = torch.arange(len(output))
    return (F.cross_entropy(output, labels) + F.cross_entropy(output.T, labels)) / 2
