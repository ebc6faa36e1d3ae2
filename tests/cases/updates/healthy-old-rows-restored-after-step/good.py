"""gradcli run good.py

AdamW's decay does touch the rows whose gradient is masked, but they are copied back after every
step, so only the new row changes.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(9, 6)
        self.project = nn.Linear(6, 3).requires_grad_(False)

    def forward(self, ids):
        return self.project(self.tokens(ids).mean(1))


model = TextEncoder()
optimizer = torch.optim.AdamW(model.tokens.parameters(), lr=0.1)
original = model.tokens.weight.detach().clone()
concept = torch.randn(3).expand(16, 3)

for step in range(20):
    prompts = torch.randint(0, 8, (16, 3))
    prompts[:, 0] = 8
    loss = F.mse_loss(model(prompts), concept)
    loss.backward()
    model.tokens.weight.grad[:8] = 0
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model.tokens.weight[:8] = original[:8]

print(f"final loss {loss.item():.4f}")
