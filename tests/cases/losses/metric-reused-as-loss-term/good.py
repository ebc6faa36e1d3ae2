"""gradcli check good.py:Model --verify --input 4x16 --target 4x16 --loss good.py:loss"""

import torch.nn as nn
import torch.nn.functional as F

CORRELATION_WEIGHT = 0.8


class Metric:
    def __call__(self, prediction, truth):
        return self.compute(prediction.detach(), truth.detach())


class Correlation(Metric):
    def compute(self, prediction, truth):
        prediction = prediction - prediction.mean(dim=1, keepdim=True)
        truth = truth - truth.mean(dim=1, keepdim=True)
        return F.cosine_similarity(prediction, truth).mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 10), nn.GELU(), nn.Linear(10, 16))

    def forward(self, x):
        return self.net(x)


def loss(output, target):
    agreement = Correlation().compute(output, target)
    return F.mse_loss(output, target) + CORRELATION_WEIGHT * (1 - agreement)
