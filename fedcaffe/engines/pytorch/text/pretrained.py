"""Loads a pretrained model through `transformers`, and gives it adapters through `peft`."""

from __future__ import annotations

import json
import re
import warnings
from functools import lru_cache
from importlib import import_module
from typing import Any, Collection, NamedTuple

import torch
from torch import nn

from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import ADAPTER_CONFIG, HuggingFace, LoRA
from layers.draws import seeded
from layers.loading.settings import InputError, suggest
from layers.text import hub
from layers.text.rows import Tokens

_QUERY_OR_VALUE = re.compile(r"(q|v|query|value)(_\w+)?")
_FETCHING_KERNELS = ("mra", "rwkv", "yoso")
"""Kinds of model for which transformers has no way to turn that off."""


class Base(NamedTuple):
    """A model with its adapters. A process has one, which nothing changes."""

    model: Any
    names: dict[str, str]
    """For each trained tensor, from the name under which peft stores it to its name in `model`."""
    files: dict[str, str]
    """What peft and transformers need beside those tensors, by file name."""


def configuration(settings: HuggingFace) -> Any:
    """The model's own, with the user's changes and without its choices of code from the hub."""
    with hub.fetching("model", settings.id) as library:
        trust = settings.remote_code
        config = library.AutoConfig.from_pretrained(settings.id, trust_remote_code=trust)
    known = config.to_dict()
    for key, value in settings.config.items():
        require(key in known, f"model.config: {settings.id} has no '{key}'{suggest(key, known)}")
        setattr(config, key, value)
    require(
        not getattr(config, "quantization_config", None),
        f"{settings.id} is quantized; take the model that it was made from",
    )
    require(
        settings.remote_code or config.model_type not in _FETCHING_KERNELS,
        f"on a GPU, {settings.id} runs code from the hub. To allow it, set model.remote_code=true",
    )
    config._attn_implementation = config._experts_implementation = None
    return config


def head_classes(settings: HuggingFace) -> list[str] | None:
    """The labels of the head that the model keeps, if it has one."""
    config = configuration(settings)
    if settings.new_head or not _classifies(config):
        return None
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def _classifies(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def release() -> None:
    """Free the model that this process has loaded."""
    load.cache_clear()


@lru_cache(maxsize=1)
def load(options: str, tokens: Tokens, seed: int, edition: object) -> Base:
    """`options` is the settings as JSON. The seed draws the adapters and any new head."""
    settings = HuggingFace.model_validate_json(options)
    with seeded(seed):
        model, fresh = _pretrained(settings, tokens)
        adapted = _with_adapters(model, settings.lora, fresh, tokens)
    stored = import_module("peft").get_peft_model_state_dict(adapted, save_embedding_layers=False)
    own_names = {each.data_ptr(): name for name, each in model.named_parameters()}
    names = {name: own_names[tensor.data_ptr()] for name, tensor in stored.items()}
    options_of_peft = {**adapted.peft_config["default"].to_dict(), "inference_mode": True}
    files = {
        ADAPTER_CONFIG: json.dumps(options_of_peft, indent=1, default=sorted),
        "config.json": model.config.to_json_string(),
    }
    return Base(model.requires_grad_(False), names, files)


def _pretrained(settings: HuggingFace, tokens: Tokens) -> tuple[Any, set[str]]:
    """The model for this task, and the names of the tensors that its files did not give."""
    config = _for_task(configuration(settings), settings, tokens)
    with hub.fetching("model", settings.id) as library:
        task = "CausalLM" if tokens.predicts_words else "SequenceClassification"
        model, report = getattr(library, f"AutoModelFor{task}").from_pretrained(
            settings.id,
            config=config,
            dtype=torch.float32,
            trust_remote_code=settings.remote_code,
            use_kernels=False,  # By default it would fetch code for some layers from the hub.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    embedded = model.get_input_embeddings().weight.shape[0]
    require(
        tokens.vocabulary <= embedded,
        f"it knows {embedded:,} tokens, and the data's tokenizer has {tokens.vocabulary:,}",
    )
    misshapen = {name for name, *_ in report["mismatched_keys"]}
    head = tuple(f"{name}." for name in _head_of(model, tokens))
    for name in sorted(name for name in misshapen if not name.startswith(head)):
        raise InputError(f"its '{name}' is stored in another shape than its configuration says")
    if misshapen and not settings.new_head:
        raise InputError(f"its head is not for {tokens.classes} classes; set model.new_head=true")
    if settings.new_head:
        _draw_again(model, _head_of(model, tokens))
    return model, set(report["missing_keys"])


def _for_task(config: Any, settings: HuggingFace, tokens: Tokens) -> Any:
    require(
        tokens.predicts_words or not tokens.by_position,
        "it classifies whole texts or predicts next words, and the data has other labels at each "
        "position; give a module of your own",
    )
    config.use_cache = False
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokens.padding
    if tokens.predicts_words:
        require(not settings.new_head, "new_head is for classes, and next words are predicted")
        return config
    names = tokens.class_names or tuple(map(str, range(tokens.classes)))
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    return config


def _head_of(model: Any, tokens: Tokens) -> list[str]:
    """The submodules after the backbone that are trained. A language model's stays frozen."""
    others = (item for item in model.named_children() if item[1] is not model.base_model)
    return [name for name, part in others if list(part.parameters()) and not tokens.predicts_words]


def _draw_again(model: Any, head: Collection[str]) -> None:
    deviation = getattr(model.config, "initializer_range", 0.02)
    for part in (part for name in head for part in model.get_submodule(name).modules()):
        if isinstance(part, nn.Linear):
            nn.init.normal_(part.weight, std=deviation)
        if isinstance(part, nn.Linear) and part.bias is not None:
            nn.init.zeros_(part.bias)


def _with_adapters(model: Any, lora: LoRA, fresh: Collection[str], tokens: Tokens) -> Any:
    """Layers that the files lacked are trained whole, or the result could not be loaded again."""
    peft, head = import_module("peft"), _head_of(model, tokens)
    layers = {name.rpartition(".")[0] for name in fresh}
    others = sorted(name for name in layers if name.partition(".")[0] not in head)
    for name in (name for name in others if "pooler" not in name):
        raise InputError(f"its files have no weights for '{name}', so it is not for this task")
    options = peft.LoraConfig(
        task_type="CAUSAL_LM" if tokens.predicts_words else "SEQ_CLS",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora),
        modules_to_save=[*head, *others] or None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # It corrects that itself.
        return peft.get_peft_model(model, options)


def _targets(model: Any, lora: LoRA) -> list[str] | str:
    paths = [name for name, part in model.named_modules() if hasattr(part, "weight")]
    names = {path.rpartition(".")[2] for path in paths}
    if isinstance(lora.targets, list):
        for target in lora.targets:
            is_known = any(f".{path}".endswith(f".{target}") for path in paths)
            require(is_known, f"lora.targets: it has no layer '{target}'{suggest(target, names)}")
        return lora.targets
    if lora.targets == "all-linear":
        return lora.targets
    usual = import_module("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    found = usual.get(model.config.model_type) or sorted(filter(_QUERY_OR_VALUE.fullmatch, names))
    require(found, "its queries and values have unusual names; set model.lora.targets=all-linear")
    return list(found)
