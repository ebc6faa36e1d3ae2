"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 4)
layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
model = nn.TransformerEncoder(layer, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens, padding = x.view(4, 4, 4), torch.arange(4).expand(4, 4) > 2
for _ in range(3):
    optimizer.zero_grad()
    F.mse_loss(model.train()(tokens), tokens).backward()
    optimizer.step()
    with torch.no_grad():
        print(model.eval()(tokens, src_key_padding_mask=padding).double().sum().item())
