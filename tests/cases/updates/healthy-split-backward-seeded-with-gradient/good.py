"""gradcli run good.py

The head is stepped first, and the gradient at the cut then seeds the encoder's backward.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

client = nn.Sequential(nn.Linear(6, 10), nn.Tanh())
server = nn.Linear(10, 2)
client_opt = torch.optim.SGD(client.parameters(), lr=0.1, momentum=0.9)
server_opt = torch.optim.Adam(server.parameters(), lr=0.01)
for _ in range(14):
    x = torch.randn(16, 6)
    sent = client(x)
    received = sent.detach().requires_grad_()
    server_opt.zero_grad()
    F.mse_loss(server(received), x[:, :2]).backward()
    nn.utils.clip_grad_norm_(server.parameters(), 1.0)
    server_opt.step()
    client_opt.zero_grad()
    sent.backward(received.grad)
    nn.utils.clip_grad_norm_(client.parameters(), 1.0)
    client_opt.step()
