"""gradcli check bad.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss bad.py:loss

The classifier ends in nn.Softmax and CrossEntropyLoss applies another, so the loss cannot fall
below 0.74.
"""

import torch.nn as nn

criterion = nn.CrossEntropyLoss()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Sequential(
            nn.Linear(6, 16),
            nn.GELU(),
            nn.Linear(16, 4),
            nn.Softmax(dim=1),
        )

    def forward(self, x):
        return self.classifier(x)  # finds: double-activation


def loss(output, target):
    return criterion(output, target)
