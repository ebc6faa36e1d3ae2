"""gradcli run good.py"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Upscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 16)
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        return self.head(F.leaky_relu(self.body(x)))


coarse = torch.randn(200, 4)
loader = DataLoader(TensorDataset(coarse, coarse.repeat_interleave(2, 1)), batch_size=10, shuffle=True)
epochs = 6

model = Upscaler()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=epochs // 2, gamma=0.1)

for epoch in range(epochs):
    for low, high in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(low), high)
        loss.backward()
        optimizer.step()
    scheduler.step()

print(f"final loss {loss.item():.4f}")
