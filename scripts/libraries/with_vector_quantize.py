# install: vector-quantize-pytorch
import harness
import torch
from vector_quantize_pytorch import VectorQuantize

encoder, decoder = harness.classifier(), torch.nn.Linear(2, 8)
model = torch.nn.ModuleList([encoder, VectorQuantize(dim=2, codebook_size=8), decoder])
harness.follow(model.parameters)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(20):
    x = torch.randn(4, 8, 8)
    codes, _, commitment = model[1](encoder(x))
    optimizer.zero_grad()
    (torch.nn.functional.mse_loss(decoder(codes), x) + commitment).backward()
    optimizer.step()
