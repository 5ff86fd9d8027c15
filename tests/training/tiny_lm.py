"""dags/training/streamed_lm.py with a model of a few thousand weights. Ship the two files together."""

from collections import namedtuple

import torch
from torch import nn

Output = namedtuple("Output", "loss")


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, 16)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2))
        self.head = nn.Linear(16, 128, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden)
        return Output(nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), tokens[:, 1:]))


def collate(texts):
    return {"tokens": torch.tensor([list(text.ljust(20).encode()) for text in texts])}


def train(config):
    from streamed_lm import fine_tune

    torch.manual_seed(0)
    model = TinyModel()
    fine_tune(model, model.layers, collate, config)
