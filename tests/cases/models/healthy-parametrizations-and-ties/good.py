"""gradcli check good.py:Model --input 4x8"""

from torch import nn
from torch.nn.utils import prune


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.b = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.c = nn.utils.weight_norm(nn.Linear(8, 8))
        self.d = nn.utils.parametrizations.orthogonal(nn.Linear(8, 8))
        self.e = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.f = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.a.weight
        self.transposed = self.a.weight.t()
        self.order = [self.b, self.c, self.d, self.e, self.f, self.tied]

    def forward(self, x):
        for layer in self.order:
            x = layer(x)
        return self.head(self.a(x) @ self.transposed)
