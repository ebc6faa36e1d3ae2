"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(6, 6)
        self.kind = nn.Linear(6, 3)
        self.price = nn.Linear(6, 1)

    def forward(self, x):
        h = torch.tanh(self.trunk(x))
        return self.kind(h), self.price(h)


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, kinds, prices = torch.randn(16, 6), torch.randint(3, (16,)), torch.randn(16)

for step in range(12):
    optimizer.zero_grad()
    logits, price = model(x)
    kind_loss = F.cross_entropy(logits, kinds)
    price_loss = (price.squeeze(1) - prices).pow(2).mean()
    kind_loss.backward(retain_graph=True)
    price_loss.backward()
    optimizer.step()
