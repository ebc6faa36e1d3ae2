"""gradcli run bad.py

The second clip acts on the critic's spent gradients, so the actor steps unclipped.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
actor = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.05)
actor_optimizer = torch.optim.SGD(actor.parameters(), lr=0.05)

for step in range(12):
    state = torch.randn(16, 4)
    payoff = 20 * state[:, :3]

    critic_optimizer.zero_grad()
    F.mse_loss(critic(state).squeeze(1), payoff.mean(1)).backward()
    nn.utils.clip_grad_norm_(critic.parameters(), 0.5)
    critic_optimizer.step()

    actor_optimizer.zero_grad()
    (-(actor(state).softmax(1) * payoff).sum(1).mean()).backward()
    nn.utils.clip_grad_norm_(critic.parameters(), max_norm=0.5)  # finds: loop-order
    actor_optimizer.step()

print(f"{actor[0].weight.norm():.4f}")
