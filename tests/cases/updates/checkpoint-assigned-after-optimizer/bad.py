"""gradcli run bad.py

assign=True replaces the model's Parameter objects, so the optimizer that was built first steps
tensors that are no longer in the model.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


checkpoint = Net().state_dict()

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
model.load_state_dict(checkpoint, assign=True)  # finds: not-in-optimizer body.weight body.bias

for step in range(12):
    x = torch.randn(32, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.4f}")
