# install: torch_geometric
import harness
import torch
from torch_geometric.nn import GAT

model = GAT(8, 16, num_layers=2, out_channels=2, heads=2, dropout=0.1)
harness.plant(model.convs[0])
harness.follow(model.parameters)
(x, y), edges = harness.blobs(64).tensors, torch.randint(64, (2, 128))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(20):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x, edges), y).backward()
    optimizer.step()
