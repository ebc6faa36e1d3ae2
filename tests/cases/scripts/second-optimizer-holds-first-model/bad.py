"""gradcli run bad.py

The critic's optimizer was given the actor's parameters, so the critic gets gradients but is never
updated.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(4, 16)
        self.logits = nn.Linear(16, 2)

    def forward(self, x):
        return self.logits(torch.tanh(self.features(x)))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 16)
        self.value = nn.Linear(16, 1)

    def forward(self, x):
        return self.value(torch.tanh(self.hidden(x)))


actor, critic = Actor(), Critic()
actor_opt = torch.optim.Adam(actor.parameters(), lr=0.01)
critic_opt = torch.optim.Adam(actor.parameters(), lr=0.03)  # finds: not-in-optimizer critic.hidden.weight critic.hidden.bias

for episode in range(6):
    states = torch.randn(32, 4)
    policy = torch.distributions.Categorical(logits=actor(states))
    actions = policy.sample()
    rewards = (actions == (states[:, 0] > 0)).float()
    advantage = rewards - critic(states).squeeze(1)
    loss = advantage.pow(2).mean() - (policy.log_prob(actions) * advantage.detach()).mean()

    actor_opt.zero_grad()
    critic_opt.zero_grad()
    loss.backward()
    actor_opt.step()
    critic_opt.step()

print(f"final loss {loss.item():.4f}")
