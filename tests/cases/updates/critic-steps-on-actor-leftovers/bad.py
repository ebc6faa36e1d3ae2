"""gradcli run bad.py

The critic's gradients are cleared after its step, so what the actor's loss leaves in them goes
into the next update.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))

    def forward(self, state, action=None):
        action = self.actor(state) if action is None else action
        return self.critic(torch.cat([state, action], 1))


def descend(optimizer, objective):
    objective.backward()  # finds: unintended-update critic.0.weight critic.2.weight
    optimizer.step()
    optimizer.zero_grad()


agent = Agent()
pi_opt = torch.optim.Adam(agent.actor.parameters(), lr=0.003)
q_opt = torch.optim.Adam(agent.critic.parameters(), lr=0.01)
for _ in range(14):
    state, action = torch.randn(16, 4), torch.rand(16, 2) * 2 - 1
    reward = -(action - state[:, :2]).square().mean(1, keepdim=True)
    descend(q_opt, F.mse_loss(agent(state, action), reward))
    descend(pi_opt, -agent(state).mean())
