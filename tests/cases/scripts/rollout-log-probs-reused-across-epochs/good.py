"""gradcli run good.py"""

import torch
from torch import nn

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

for rollout in range(3):
    states = torch.randn(32, 4)
    behaviour = torch.distributions.Categorical(logits=policy(states))
    actions = behaviour.sample()
    old_log_prob = behaviour.log_prob(actions).detach()
    advantage = (actions == states[:, :3].argmax(dim=1)).float() - 1 / 3

    for epoch in range(3):
        log_prob = torch.distributions.Categorical(logits=policy(states)).log_prob(actions)
        ratio = torch.exp(log_prob - old_log_prob)
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(f"final loss {loss.item():.4f}")
