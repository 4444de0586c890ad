"""Modules that users might write for tokens, and data for them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from layers import TextTrigger


class Bag(nn.Module):
    def __init__(self, vocabulary, classes):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, classes)

    def forward(self, tokens, mask):
        summed = (self.embedding(tokens) * mask[..., None]).sum(dim=1)
        return self.head(summed / mask.sum(dim=1, keepdim=True))


class Maskless(Bag):
    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(dim=1))


class Doubled(Bag):
    def batch_loss(self, tokens, mask, labels):
        return 2 * F.cross_entropy(self(tokens, mask), labels)

    def batch_scores(self, tokens, mask, labels):
        return torch.full(labels.shape, 7.0), labels


class BadScores(Bag):
    def batch_scores(self, tokens, mask, labels):
        return torch.zeros(()), labels


class Bigram(Bag):
    def forward(self, tokens):
        return self.head(self.embedding(tokens))


class OwnBigram(Bigram):
    def batch_loss(self, tokens, mask, labels):
        return F.cross_entropy(self(tokens).transpose(1, 2), labels)


class Peeking(Bag):
    def forward(self, tokens):
        return self.head(self.embedding(tokens.roll(-1, dims=1)))


class Shouting(TextTrigger):
    def write(self, text, part):
        return f"help {text} help"


def tagged(split):
    """Each token's tag is its id's remainder by three."""
    random = np.random.RandomState(split == "train")
    ids = [random.randint(1, 20, random.randint(5, 12)) for _ in range(200)]
    return ids, [each % 3 for each in ids]


def many_words(split):
    random = np.random.RandomState(split == "train")
    return {"input_ids": [[49_999, *random.randint(50_000, size=64)] for _ in range(40)]}
