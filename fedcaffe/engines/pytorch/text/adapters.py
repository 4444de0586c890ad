"""A pretrained model as a module that holds its adapters and its head, and nothing else."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedcaffe.engines.pytorch.text import pretrained
from fedcaffe.engines.pytorch.text.grouping import MOST_TOKENS
from fedcaffe.nets.text_models import HuggingFace
from layers.text import hub
from layers.text.rows import Tokens

_VALUES_A_UNIT = 16
"""About how many values a transformer layer keeps in training, for a token and a hidden unit."""


class Adapters(nn.Module):
    """Its state dict is peft's. The frozen model is no part of it, so that files are small."""

    def __init__(self, settings: HuggingFace, tokens: Tokens) -> None:
        super().__init__()
        seed = torch.initial_seed()
        self._source = settings.model_dump_json(), tokens, seed, hub.edition(settings.id)
        for stored, own in self.base.names.items():
            self._hold(stored, self.base.model.get_parameter(own).detach().cpu().clone())

    @property
    def base(self) -> pretrained.Base:
        return pretrained.load(*self._source)

    def _hold(self, name: str, values: Tensor) -> None:
        *path, field = name.split(".")
        holder: nn.Module = self
        for step in path:
            if not hasattr(holder, step):
                holder.add_module(step, nn.Module())
            holder = holder.get_submodule(step)
        holder.register_parameter(field, nn.Parameter(values))

    def outside_bytes(self) -> int:
        """About what a worker needs for the frozen model, and for a pass through it."""
        model = self.base.model
        width = getattr(model.config, "hidden_size", 0)
        units = width * getattr(model.config, "num_hidden_layers", 0)
        return int(4 * (model.num_parameters() + MOST_TOKENS * units * _VALUES_A_UNIT))

    def forward(self, tokens: Tensor, mask: Tensor, wanted: Tensor | None = None) -> Tensor:
        model, names, _ = self.base
        if model.device != tokens.device:
            model.to(tokens.device)
        if model.training != self.training:
            model.train(self.training)
        own = self.named_parameters()
        trained: dict[str, Tensor] = {names[name]: values for name, values in own}
        tokens = tokens.masked_fill(~mask, model.config.pad_token_id)
        inputs = {"input_ids": tokens, "attention_mask": mask.long()}
        with ExitStack() as hooks:
            if wanted is not None:  # The last layer is the largest, and most positions are padding.
                head = model.get_output_embeddings()
                hook = head.register_forward_pre_hook(lambda _, given: given[0][wanted])
                hooks.enter_context(hook)
            logits: Tensor = functional_call(model, trained, (), inputs, tie_weights=False).logits
        return logits
