"""A loop that saves a checkpoint at step 20, and forgets the optimizer when it resumes."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
batches = torch.randn(40, 32, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
start = 0
if "--resume" in sys.argv:
    model.load_state_dict(torch.load("last.pt"))
    start = 20

for step in range(start, 40):
    if step == 20 and not start:
        torch.save(model.state_dict(), "last.pt")
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batches[step]), batches[step, :, :1]).backward()
    optimizer.step()
