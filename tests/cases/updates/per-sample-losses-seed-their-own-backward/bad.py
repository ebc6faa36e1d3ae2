"""gradcli run bad.py

The vector of losses is passed as its own seed, which minimises half its square.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.encoder(x)))


def batch(n=16):
    x = torch.randn(n, 6)
    return x, x[:, :3].argmax(1)


model = Net()
criterion = nn.CrossEntropyLoss(reduction="none")
opt = torch.optim.RMSprop(model.parameters(), lr=0.005)
for _ in range(15):
    x, y = batch()
    losses = criterion(model(x), y)
    losses.backward(gradient=losses.data)  # finds: loop-order
    opt.step()
    opt.zero_grad()
