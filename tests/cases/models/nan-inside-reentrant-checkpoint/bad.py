"""gradcli check bad.py:Model --input 4x8"""

from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)
        self.b = nn.Linear(8, 8)

    def forward(self, x):
        def block(h):
            h = self.b(h)
            return (h - h[0]).abs().sqrt()  # finds: non-finite a.weight b.weight

        return self.head(checkpoint(block, self.a(x), use_reentrant=True))
