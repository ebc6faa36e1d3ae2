"""gradcli check bad.py:Model --verify --input 3x5x4

hidden[0] is the state of the first LSTM layer, so the second layer's gradients are all zeros.
"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, batch_first=True)
        self.forecast = nn.Linear(6, 1)

    def forward(self, series):
        _, (hidden, _) = self.lstm(series)
        summary = hidden[0]  # finds: zero-gradient lstm.weight_ih_l1 lstm.weight_hh_l1
        return self.forecast(summary)
