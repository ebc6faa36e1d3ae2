# install: lightning
# variants: trainer | fabric
import sys

import harness
import lightning
import torch
from torch.nn.functional import cross_entropy


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = harness.classifier()

    def training_step(self, batch, index):
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


task, loader = Task(), torch.utils.data.DataLoader(harness.blobs(), batch_size=16)
harness.follow(task.parameters, norms="backward")
if sys.argv[1] == "trainer":
    lightning.Trainer(max_epochs=2, logger=False, gradient_clip_val=0.5).fit(task, loader)
else:
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = fabric.setup(task.net, task.configure_optimizers())
    for x, y in fabric.setup_dataloaders(loader):
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(x), y))
        optimizer.step()
