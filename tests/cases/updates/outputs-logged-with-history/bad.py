"""gradcli run bad.py

Every step's output is kept for the summary with its history, including a metric whose saved
tensors no backward ever frees.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class DepthNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 3, padding=1)
        self.depth = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        return self.depth(F.elu(self.features(x)))


def training_step(model, images):
    truth = images.mean(1, keepdim=True)
    depth = model(images)
    return {"loss": F.l1_loss(depth, truth), "rmse": (depth - truth).square().mean().sqrt()}


model = DepthNet()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

outputs = []
for step in range(50):
    optimizer.zero_grad()
    output = training_step(model, torch.randn(4, 3, 8, 8))
    output["loss"].backward()
    optimizer.step()
    outputs.append(output)  # finds: graph-retained

print(f"mean rmse {sum(o['rmse'].item() for o in outputs) / len(outputs):.4f}")
