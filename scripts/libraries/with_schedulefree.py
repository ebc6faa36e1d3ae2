# install: schedulefree
import harness
import schedulefree
import torch

model = harness.classifier()
harness.follow(model.parameters)
optimizer, data = schedulefree.AdamWScheduleFree(model.parameters(), 0.01), harness.blobs()
for _ in range(3):
    optimizer.train()
    for x, y in torch.utils.data.DataLoader(data, batch_size=16, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.eval()
    with torch.no_grad():
        model(data.tensors[0])
