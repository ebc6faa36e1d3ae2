"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 8)
        self.project = nn.Linear(8, 4)

    def forward(self, ids):
        return self.project(torch.tanh(self.tokens(ids)).mean(1))


new_token = 10
concept = torch.randn(4).expand(16, 4)

model = TextEncoder()
model.project.requires_grad_(False)
optimizer = torch.optim.AdamW(model.tokens.parameters(), lr=0.05, weight_decay=0.0)
old_rows = torch.arange(11) != new_token

for step in range(20):
    prompts = torch.randint(0, new_token, (16, 4))
    prompts[:, -1] = new_token
    loss = F.mse_loss(model(prompts), concept)
    loss.backward()
    model.tokens.weight.grad[old_rows] = 0
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
