# install: accelerate
import accelerate
import harness
import torch

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = harness.classifier()
harness.follow(model.parameters)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), 0.01),
    torch.utils.data.DataLoader(harness.blobs(), batch_size=8),
)
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
