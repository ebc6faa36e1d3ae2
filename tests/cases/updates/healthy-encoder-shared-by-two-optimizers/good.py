"""gradcli run good.py

Both optimizers hold the encoder, but each clears it and steps it with the gradient of its own
loss, so no gradient is used twice.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(6, 10), nn.Tanh())
value = nn.Linear(10, 1)
decoder = nn.Linear(10, 6)
value_opt = torch.optim.Adam([*encoder.parameters(), *value.parameters()], lr=0.02)
decoder_opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.02)

for step in range(14):
    states = torch.randn(32, 6)

    value_loss = F.mse_loss(value(encoder(states)), states[:, :1] - states[:, 1:2])
    value_opt.zero_grad()
    value_loss.backward()
    value_opt.step()

    decoder_loss = F.mse_loss(decoder(encoder(states)), states)
    decoder_opt.zero_grad()
    decoder_loss.backward()
    decoder_opt.step()

print(f"final loss {value_loss.item():.4f}")
