"""A part-of-speech tagger: embeddings, a two-way LSTM and a linear layer."""

from torch import nn


class Tagger(nn.Module):
    def __init__(self, words=100, hidden=16, tags=5):
        super().__init__()
        self.embed = nn.Embedding(words, hidden)
        self.lstm = nn.LSTM(hidden, hidden, batch_first=True, bidirectional=True)
        self.classify = nn.Linear(2 * hidden, tags)

    def forward(self, tokens, mask):
        states, _ = self.lstm(self.embed(tokens))
        return self.classify(states * mask[..., None])
