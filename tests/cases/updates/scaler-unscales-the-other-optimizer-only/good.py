"""gradcli run good.py"""

import torch
import torch.nn.functional as F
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
enc_opt = torch.optim.SGD(model.encoder.parameters(), lr=0.05)
head_opt = torch.optim.SGD(model.head.parameters(), lr=0.2)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(15):
    x, y = batch()
    model.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.unscale_(enc_opt)
    scaler.unscale_(head_opt)
    nn.utils.clip_grad_norm_(model.encoder.parameters(), 1.0)
    nn.utils.clip_grad_norm_(model.head.parameters(), 1.0)
    scaler.step(enc_opt)
    scaler.step(head_opt)
    scaler.update()
