"""gradcli check bad.py:Model --verify --input 6x4 --input 2x10:int64:0..6

index_add returns a new tensor that is thrown away, so the messages never reach the nodes.
"""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(8, 5)
        self.update = nn.Linear(4 + 5, 3)

    def forward(self, nodes, edges):
        src, dst = edges
        messages = torch.tanh(self.message(torch.cat([nodes[src], nodes[dst]], dim=-1)))
        inbox = nodes.new_zeros(len(nodes), 5)
        inbox.index_add(0, dst, messages)  # finds: dead-end message.weight message.bias
        return self.update(torch.cat([nodes, inbox], dim=-1))
