"""gradcli check bad.py:Model --verify --input 4x6 --input 3

The generated weights are assigned to .data of another layer, which autograd does not record, so
the hypernetwork gets nothing.
"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hyper = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2 * 6))
        self.task_layer = nn.Linear(6, 2)

    def forward(self, x, task_code):
        generated = self.hyper(task_code).view(2, 6)
        self.task_layer.weight.data = generated  # finds: detached hyper.0.weight hyper.0.bias
        return self.task_layer(x)
