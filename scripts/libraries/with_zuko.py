# install: zuko
import harness
import torch
import zuko

model = torch.nn.ModuleList([harness.classifier(), zuko.flows.NSF(3, 2, transforms=2)])
harness.follow(model.parameters)
optimizer = torch.optim.Adam(model.parameters())
for x, _ in torch.utils.data.DataLoader(harness.blobs(), batch_size=20):
    loss = -model[1](model[0](x)).log_prob(x[:, :3]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
