"""gradcli run good.py

The state is detached between chunks on purpose, and every parameter still gets a gradient from its
own chunk.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(1, 8, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, x, state):
        out, state = self.rnn(x, state)
        return self.head(out), state


series = torch.sin(torch.arange(49) * 0.3).view(1, -1, 1)

model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
state = None

for start in range(0, 48, 6):
    prediction, state = model(series[:, start : start + 6], state)
    state = tuple(s.detach() for s in state)
    loss = F.mse_loss(prediction, series[:, start + 1 : start + 7])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
