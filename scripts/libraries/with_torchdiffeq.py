# install: torchdiffeq
# variants: odeint | odeint_adjoint
import sys

import harness
import torch
import torchdiffeq


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
        )

    def forward(self, time, state):
        return self.net(state)


model = torch.nn.ModuleDict({"encoder": harness.classifier(), "field": Field()})
harness.follow(model.parameters)
optimizer, solve = torch.optim.Adam(model.parameters(), 0.01), getattr(torchdiffeq, sys.argv[1])
for x, y in torch.utils.data.DataLoader(harness.blobs(), batch_size=20):
    states = solve(model.field, model.encoder(x), torch.tensor([0.0, 1.0]), rtol=1e-3, atol=1e-3)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(states[-1], y).backward()
    optimizer.step()
