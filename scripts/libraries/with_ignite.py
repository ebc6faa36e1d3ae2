# install: pytorch-ignite
import harness
import torch
from ignite import engine, metrics

model = harness.classifier()
harness.follow(model.parameters)
loader = torch.utils.data.DataLoader(harness.blobs(), batch_size=16, shuffle=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
trainer = engine.create_supervised_trainer(
    model, optimizer, torch.nn.CrossEntropyLoss(), gradient_accumulation_steps=2
)
evaluator = engine.create_supervised_evaluator(model, {"accuracy": metrics.Accuracy()})
trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
trainer.run(loader, max_epochs=3)
