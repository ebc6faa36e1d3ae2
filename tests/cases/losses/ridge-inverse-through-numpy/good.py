"""gradcli check good.py:Model --verify --input 10x6 --input 10x2 --input 5x6 --target 5x2 --loss good.py:loss"""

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
        inverse = torch.linalg.inv(gram)
        solution = inverse @ known.T @ answers
        return torch.tanh(self.encoder(query)) @ solution


def loss(output, target):
    return F.mse_loss(output, target)
