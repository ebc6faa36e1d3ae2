"""gradcli check bad.py:Model --verify --input 10x6 --input 10x2 --input 5x6 --target 5x2 --loss bad.py:loss

The Gram matrix is inverted in NumPy, so the encoder's gradient lacks the part that goes through
the inverse.
"""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)

    def forward(self, support, answers, query):
        known = torch.tanh(self.encoder(support))
        gram = known.T @ known + 0.5 * torch.eye(4)
        inverse = torch.from_numpy(np.linalg.inv(gram.detach().cpu().numpy()))  # finds: cut-path encoder.weight encoder.bias
        solution = inverse @ known.T @ answers
        return torch.tanh(self.encoder(query)) @ solution


def loss(output, target):
    return F.mse_loss(output, target)
