"""gradcli run good.py

The list keeps graphs only until the episode's one backward pass and is then emptied; episodes get
longer, but no finished graph stays alive.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 10)
        self.action = nn.Linear(10, 2)
        self.log_probs = []

    def forward(self, state):
        choice = torch.distributions.Categorical(logits=self.action(torch.tanh(self.body(state))))
        action = choice.sample()
        self.log_probs.append(choice.log_prob(action))
        return action.item()


policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)

history = []
for episode in range(16):
    rewards = []
    for state in torch.randn(4 + episode, 4):
        rewards.append(1.0 if policy(state) == int(state[0] > 0) else -1.0)
    loss = -(torch.stack(policy.log_probs) * torch.tensor(rewards)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    policy.log_probs.clear()
    history.append(loss.detach())

print(f"final loss {history[-1]:.4f}")
