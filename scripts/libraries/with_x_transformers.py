# install: x-transformers
import harness
import torch
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

layers = Decoder(dim=16, depth=2, heads=2, rotary_pos_emb=True, ff_glu=True)
net = TransformerWrapper(num_tokens=20, max_seq_len=8, attn_layers=layers)
model = AutoregressiveWrapper(net)
harness.plant(net.token_emb)
harness.follow(model.parameters)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(14):
    model(torch.randint(1, 20, (4, 9))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
model.generate(torch.ones(1, 2, dtype=torch.long), 4)
