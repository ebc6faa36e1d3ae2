# install: snntorch
import harness
import snntorch
import torch
from snntorch import functional, surrogate, utils

spikes = {"beta": 0.9, "spike_grad": surrogate.fast_sigmoid(), "init_hidden": True}
model = torch.nn.Sequential(
    torch.nn.Linear(8, 16),
    snntorch.Leaky(**spikes),
    torch.nn.Linear(16, 2),
    snntorch.Leaky(**spikes, output=True),
)
harness.plant(model[0])
harness.follow(model.parameters)
optimizer, criterion = torch.optim.Adam(model.parameters(), 0.01), functional.ce_rate_loss()
for x, y in torch.utils.data.DataLoader(harness.blobs(), batch_size=16):
    utils.reset(model)
    loss = criterion(torch.stack([model(x)[0] for _ in range(6)]), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
