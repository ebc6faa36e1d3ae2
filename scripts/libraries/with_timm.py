# install: timm
import harness
import timm
import torch
from timm import data, loss, optim, utils

model = timm.create_model("test_vit", img_size=32, num_classes=4, drop_path_rate=0.1)
harness.plant(model.patch_embed)
harness.follow(model.parameters)
optimizer, average = optim.create_optimizer_v2(model, "lamb", 1e-3), utils.ModelEmaV3(model)
mixup, criterion = data.Mixup(num_classes=4), loss.SoftTargetCrossEntropy()
for _ in range(12):
    x, y = mixup(torch.randn(8, 3, 32, 32), torch.randint(4, [8]))
    optimizer.zero_grad()
    criterion(model(x), y).backward()
    utils.dispatch_clip_grad(list(model.parameters()), 0.1, mode="agc")
    optimizer.step()
    average.update(model)
