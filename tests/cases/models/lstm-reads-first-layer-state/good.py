"""gradcli check good.py:Model --verify --input 3x5x4"""

import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, batch_first=True)
        self.forecast = nn.Linear(6, 1)

    def forward(self, series):
        _, (hidden, _) = self.lstm(series)
        summary = hidden[-1]
        return self.forecast(summary)
