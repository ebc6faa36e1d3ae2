"""gradcli check good.py:Model --verify --input 3:int64:0..500 --input 3x4:int64:1..200

The tables get sparse gradients that touch only the rows looked up, which is what they should get.
"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(500, 4, sparse=True)
        self.history = nn.EmbeddingBag(200, 4, mode="mean", sparse=True, padding_idx=0)
        self.score = nn.Linear(8, 1)

    def forward(self, user_ids, clicked):
        features = torch.cat([self.users(user_ids), self.history(clicked)], dim=-1)
        return self.score(torch.tanh(features))
