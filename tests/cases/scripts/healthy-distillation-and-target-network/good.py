"""gradcli run good.py"""

import torch
import torch.nn.functional as F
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
student, teacher, target = Net(), Net(), Net()
optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
for step in range(12):
    with torch.no_grad():
        goal = teacher(x)
    optimizer.zero_grad()
    F.mse_loss(student(x), goal + target(x).detach()).backward()
    optimizer.step()
    if step % 4 == 0:
        target.load_state_dict(student.state_dict())
