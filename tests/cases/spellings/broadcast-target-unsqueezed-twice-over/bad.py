"""gradcli check bad.py:Model --verify --input 16x6 --target 16 --loss bad.py:loss

The prediction was squeezed and the target reshaped to a column: both fixes at once.
"""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 1)

    def forward(self, x):
        return self.fc(x).squeeze(-1)


def loss(output, target):
    target = target.view(-1, 1)
    return ((output - target) ** 2).mean()  # finds: loss-broadcast
