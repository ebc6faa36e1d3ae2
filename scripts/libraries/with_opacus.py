# install: opacus
# variants: hooks | ghost
import sys

import harness
import opacus
import torch

model, mode = harness.classifier(), sys.argv[1]
harness.follow(model.parameters)
criterion = torch.nn.CrossEntropyLoss()
private, optimizer, *made, loader = opacus.PrivacyEngine(accountant="rdp").make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1),
    data_loader=torch.utils.data.DataLoader(harness.blobs(), batch_size=16),
    criterion=criterion,
    noise_multiplier=1.0,
    max_grad_norm=1.0,
    grad_sample_mode=mode,
)
criterion = made[0] if made else criterion
for x, y in loader:
    criterion(private(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
