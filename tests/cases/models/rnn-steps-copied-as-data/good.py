"""gradcli check good.py:Model --verify --input 3x5:int64:0..12"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 6)
        self.cell = nn.GRUCell(6, 8)
        self.tagger = nn.Linear(8, 4)
        self.last_state = None

    def forward(self, tokens):
        batch, steps = tokens.shape
        inputs = self.embed(tokens)
        h = inputs.new_zeros(batch, 8)
        history = inputs.new_zeros(batch, steps, 8)
        for t in range(steps):
            h = self.cell(inputs[:, t], h)
            history[:, t] = h
        self.last_state = h.detach()
        return self.tagger(history)
