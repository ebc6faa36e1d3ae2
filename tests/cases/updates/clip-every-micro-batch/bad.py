"""gradcli run bad.py

The running sum is clipped after every micro-batch, so the early ones are shrunk several times and
the last one dominates the update.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 12)
        self.label = nn.Linear(12, 2)

    def forward(self, tokens):
        return self.label(self.embed(tokens).mean(1))


accumulate = 4
batches = torch.randint(0, 20, (32, 4, 3))

model = TextClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

for index, tokens in enumerate(batches):
    loss = F.cross_entropy(model(tokens), tokens[:, 0] % 2) / accumulate
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # finds: loop-order
    if (index + 1) % accumulate == 0:
        optimizer.step()
        model.zero_grad()

print(f"final loss {loss.item():.4f}")
