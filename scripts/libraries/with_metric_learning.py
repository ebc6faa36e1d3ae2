# install: pytorch-metric-learning
import harness
import torch
from pytorch_metric_learning import losses, miners, trainers

trunk, embedder = harness.classifier(), torch.nn.Linear(2, 4)
loss = losses.ArcFaceLoss(2, 4)
models = torch.nn.ModuleList([trunk, embedder, loss])
harness.follow(models.parameters)
names = "trunk_optimizer", "embedder_optimizer", "metric_loss_optimizer"
trainers.MetricLossOnly(
    models={"trunk": trunk, "embedder": embedder},
    optimizers={name: torch.optim.Adam(each.parameters()) for name, each in zip(names, models)},
    batch_size=16,
    loss_funcs={"metric_loss": loss},
    mining_funcs={"tuple_miner": miners.MultiSimilarityMiner()},
    dataset=harness.blobs(),
    dataloader_num_workers=0,
).train(num_epochs=1)
