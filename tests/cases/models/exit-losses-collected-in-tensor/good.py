"""gradcli check good.py:Model --verify --input 6x8 --target 6:int64:0..3 --loss good.py:loss"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.exits = nn.ModuleList(nn.Linear(8, 3) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        early = []
        for stage, classifier in zip(self.stages, self.exits):
            x = F.gelu(stage(x))
            early.append(classifier(x))
        return {"logits": self.head(x), "early": early}


def loss(output, target):
    main = F.cross_entropy(output["logits"], target)
    terms = [F.cross_entropy(logits, target) for logits in output["early"]]
    extra = torch.stack(terms).mean()
    return main + 0.3 * extra
