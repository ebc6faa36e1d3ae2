"""gradcli check good.py:Model --verify --input 8x6 --target 8:int64:0..4 --loss good.py:loss"""

import torch.nn as nn

criterion = nn.CrossEntropyLoss()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Sequential(
            nn.Linear(6, 16),
            nn.GELU(),
            nn.Linear(16, 4),
        )

    def forward(self, x):
        return self.classifier(x)


def loss(output, target):
    return criterion(output, target)
