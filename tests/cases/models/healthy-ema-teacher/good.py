"""gradcli check good.py:Model --verify --input 4x6 --input 4x6 --loss good.py:loss

The teacher is a frozen copy updated by a moving average, and every student parameter gets a
gradient.
"""

import copy

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 4))
        self.predictor = nn.Linear(4, 4)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    @torch.no_grad()
    def update_teacher(self, momentum=0.99):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters()):
            slow.lerp_(fast, 1 - momentum)

    def forward(self, view_a, view_b):
        self.update_teacher()
        with torch.no_grad():
            goal = self.teacher(view_b)
        return self.predictor(self.student(view_a)), goal.detach()


def loss(output):
    prediction, goal = output
    return 1 - F.cosine_similarity(prediction, goal).mean()
