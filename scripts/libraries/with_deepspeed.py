# install: deepspeed ninja
# variants: 0 bf16 | 1 bf16 | 2 bf16 | 3 bf16
# variants: 0 fp16 | 1 fp16 | 2 fp16 | 3 fp16 | 2 bf16 ranks=2 | 3 fp16 ranks=2
import os
import socket
import sys

import harness
import torch

with socket.create_server(("127.0.0.1", 0)) as free:
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    alone |= {"MASTER_PORT": str(free.getsockname()[1]), "DS_ACCELERATOR": "cpu"}
os.environ.update(alone | os.environ)
import deepspeed.comm.torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it takes minutes to compile
deepspeed.get_accelerator().is_fp16_supported = lambda: True
stage, precision = int(sys.argv[1]), sys.argv[2]
model = harness.classifier()
config = {
    "train_micro_batch_size_per_gpu": 16,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 40},
    "gradient_clipping": 100.0,
    precision: {"enabled": True} | ({"initial_scale_power": 20} if precision == "fp16" else {}),
}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
harness.follow(lambda: [getattr(p, "ds_tensor", p) for p in model.parameters()], norms="given")
torch.manual_seed(engine.global_rank)
for x, y in torch.utils.data.DataLoader(harness.blobs(), batch_size=16):
    logits = engine(x.to(model[0].weight.dtype))
    engine.backward(torch.nn.functional.cross_entropy(logits.float(), y))
    engine.step()
    if engine.was_step_applied():
        harness.true_norms.append(float(engine.get_global_grad_norm()))
