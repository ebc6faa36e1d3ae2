# install: torchao
import harness
import torch
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import quantize_

model = harness.classifier()
quantize_(model[:1], int8_weight_only_quantized_training())
harness.follow(model.parameters)
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for x, y in torch.utils.data.DataLoader(harness.blobs(), batch_size=16):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
