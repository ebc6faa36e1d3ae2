# install: torchrl gymnasium
import harness
import torch
from tensordict.nn import TensorDictModule
from torchrl import envs, modules, objectives

env = envs.GymEnv("CartPole-v1")
env.set_seed(0)
net = modules.MLP(4, 2, num_cells=[16])
harness.plant(net[0])
actor = modules.ProbabilisticActor(
    TensorDictModule(net, ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=modules.OneHotCategorical,
    return_log_prob=True,
)
critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[16]), ["observation"])
objective = objectives.ClipPPOLoss(actor, critic)
harness.follow(objective.parameters)
optimizer = torch.optim.Adam(objective.parameters(), 1e-3)
for _ in range(12):
    with torch.no_grad():
        batch = env.rollout(32, actor, break_when_any_done=False)
    losses = objective(batch)
    (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
    optimizer.step()
    optimizer.zero_grad()
