"""gradcli check good.py:Model --input 4x8"""

from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        def block(h):
            return self.head(self.a(h))

        return checkpoint(block, x, use_reentrant=False)
