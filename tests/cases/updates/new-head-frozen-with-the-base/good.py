"""gradcli run --expect trains=score.* good.py"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 16)
        self.lora_a = nn.Linear(8, 2, bias=False)
        self.lora_b = nn.Linear(2, 16, bias=False)
        self.score = nn.Linear(16, 3)

    def forward(self, x):
        return self.score(torch.tanh(self.base(x) + self.lora_b(self.lora_a(x))))


def train_only(model, keywords):
    for name, param in model.named_parameters():
        param.requires_grad = any(word in name for word in keywords)


model = Classifier()
train_only(model, ["lora_", "score"])
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)

for step in range(12):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
