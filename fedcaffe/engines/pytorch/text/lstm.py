"""The built-in word LSTM."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fedcaffe.nets.text_models import LSTM
from layers.text.rows import Tokens

_FIRST_RANGE = 0.1


class WordLSTM(nn.Module):
    def __init__(self, settings: LSTM, tokens: Tokens) -> None:
        super().__init__()
        size, between = settings.size, settings.dropout if settings.layers > 1 else 0
        self.encoder = nn.Embedding(tokens.vocabulary, size)
        self.dropout = nn.Dropout(settings.dropout)
        self.lstm = nn.LSTM(size, size, settings.layers, batch_first=True, dropout=between)
        self.decoder = nn.Linear(size, tokens.classes)
        nn.init.uniform_(self.encoder.weight, -_FIRST_RANGE, _FIRST_RANGE)
        nn.init.zeros_(self.decoder.bias)
        if tokens.predicts_words:
            self.decoder.weight = self.encoder.weight

    def forward(self, tokens: Tensor, mask: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Logits at the `wanted` positions, or else at each row's last token."""
        states, _ = self.lstm(self.dropout(self.encoder(tokens)))
        if wanted is None:
            states = states[torch.arange(len(tokens), device=tokens.device), mask.sum(dim=1) - 1]
        else:
            states = states[wanted]
        logits: Tensor = self.decoder(self.dropout(states))
        return logits
