"""gradcli run good.py"""

import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


x = torch.randn(16, 4)
model, saved = Net(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def act(state):
    policy = torch.distributions.Bernoulli(logits=model(state))
    action = policy.sample()
    saved.append(policy.log_prob(action))
    return action.item()


for _ in range(3):
    reward = sum([act(state) for state in x])
    optimizer.zero_grad()
    (-torch.stack(saved).sum() * reward).backward()
    optimizer.step()
    saved.clear()
