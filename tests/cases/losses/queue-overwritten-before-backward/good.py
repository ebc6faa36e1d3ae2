"""gradcli check good.py:Model --verify --input 4x8 --input 4x5"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 5)
        self.register_buffer("queue", F.normalize(torch.randn(12, 5), dim=1))

    def forward(self, x, keys):
        query = F.normalize(self.encoder(x), dim=1)
        keys = F.normalize(keys, dim=1)
        positive = (query * keys).sum(dim=1, keepdim=True)
        negative = query @ self.queue.clone().T
        self.queue.data.copy_(torch.cat([keys, self.queue[: -len(keys)]]))
        logits = torch.cat([positive, negative], dim=1) / 0.2
        return -logits.log_softmax(dim=1)[:, 0].mean()
