"""The training job that `scripts/benchmark` times: `benchmark_job.py MODEL DEVICE [FEATURE...]`.

Each line of its input is a number of steps to train, after which it prints an empty line.
"""

import sys

import torch
from torch import nn

name, device, *features = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


def turns():
    """One item for each step."""
    for line in sys.stdin:
        yield from range(int(line))
        torch.ones(1, device=device).item()  # wait for the device
        print(flush=True)


def under_the_trainer():
    import transformers

    class Turns(transformers.TrainerCallback):
        steps = turns()

        def on_step_begin(self, args, state, control, **kwargs):
            control.should_training_stop = next(self.steps, None) is None

    config = transformers.GPT2Config(vocab_size=1000, n_embd=128, n_layer=4, n_head=4)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4096, 64))]
    arguments = transformers.TrainingArguments(
        "out", max_steps=10**6, save_strategy="no", logging_strategy="no", report_to=[]
    )
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Turns()]).train()


def model_and_batch():
    if name == "resnet18":
        import torchvision

        return torchvision.models.resnet18(num_classes=10), torch.randn(8, 3, 64, 64)
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        head = nn.Flatten(), nn.Linear(64 * 256, 10)
        return nn.Sequential(nn.TransformerEncoder(layer, 6), *head), torch.randn(4, 64, 256)
    if name == "recurrent":
        return nn.Sequential(nn.Linear(10, 10), nn.Dropout(0.1), nn.Tanh()), torch.randn(4, 10)
    layers = [each for _ in range(2) for each in (nn.Linear(256, 256), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(64, 256)


def by_hand():
    model, x = (each.to(device) for each in model_and_batch())
    y = torch.randint(10, (len(x),), device=device)
    if "ddp" in features:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    scaler = torch.amp.GradScaler(device) if "scaler" in features else None
    weights, log = list(model.parameters()), []

    def loss():
        output = x
        for _ in range(100 if name == "recurrent" else 1):
            output = model(output)
        return nn.functional.cross_entropy(output, y)

    for _ in turns():
        optimizer.zero_grad()
        if scaler:
            for _ in range(2):
                scaler.scale(loss() / 2).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        else:
            (total := loss()).backward()
            if "logs" in features:
                log.append([total.item(), *(each.grad.norm().item() for each in weights)])
            optimizer.step()


under_the_trainer() if name == "gpt2" else by_hand()
