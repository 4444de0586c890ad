"""Fetches from the Hugging Face hub, or from a folder, without running any code of theirs."""

from __future__ import annotations

import logging
import os
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator

from layers.loading.settings import InputError
from layers.text.vocabulary import Pretrained, Vocabulary, vocabulary_of


def transformers() -> Any:
    if not (find_spec("transformers") and find_spec("peft")):
        raise InputError(
            "pretrained models and tokenizers need transformers and peft. Install FedCaffe with "
            'its extra text, as in: pip install ".[text]"'
        )
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Some layers would fetch code when they run.
    return import_module("transformers")


@contextmanager
def fetching(what: str, name: str) -> Iterator[Any]:
    """A block that has `transformers`, keeps its reports back, and names what could not be had."""
    library = transformers()
    reports, logger = library.utils.logging, logging.getLogger("transformers")
    level, had_bars = logger.level, reports.is_progress_bar_enabled()
    logger.setLevel(logging.ERROR)
    reports.disable_progress_bar()
    try:
        yield library
    except InputError:
        raise
    except Exception as error:  # The hub, the network and a damaged file each have their own.
        raise InputError(f"cannot load the {what} '{name}': {_cause(error)}") from error
    finally:
        logger.setLevel(level)
        if had_bars:
            reports.enable_progress_bar()


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return (
            "it comes with Python code of its own, which is not run unasked. If you trust a "
            "model's code, set model.remote_code=true"
        )
    return " ".join(str(error).split())[:400] or repr(error)


def edition(name: str) -> tuple[Any, ...]:
    """What tells a folder's files from those that it had earlier. It is empty for the hub."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return tuple((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def named_vocabulary(name: str) -> Vocabulary:
    """That of a model on the hub or in a folder, or the one in a run's file."""
    if not Path(name).is_file():
        return _vocabulary(name, edition(name))
    try:
        return vocabulary_of(Path(name).read_text())
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{name}: is no run's vocabulary.json; or name a model's folder"
        ) from error


@lru_cache(maxsize=4)
def _vocabulary(name: str, edition: object) -> Pretrained:
    with fetching("tokenizer", name) as library:
        loaded = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    if len(loaded) <= len(loaded.all_special_ids):  # What it makes of a folder without the files.
        raise InputError(f"'{name}' has no tokenizer; name one in the data layer's text.tokenizer")
    # A stored tokenizer may cut and pad by itself, to a length that is not the run's.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    sample = tokenizer.encode("a")
    is_added = sample.special_tokens_mask
    first, after_last = is_added.index(0), len(is_added) - is_added[::-1].index(0)
    return Pretrained(
        {
            "kind": "pretrained",
            "tokenizer": tokenizer.to_str(),
            "size": len(loaded),
            "padding": _first_given(loaded.pad_token_id, loaded.eos_token_id, 0),
            "unknown": loaded.unk_token_id,
            "start": _first_given(loaded.bos_token_id, loaded.eos_token_id),
            "end": loaded.eos_token_id,
            "before": sample.ids[:first],
            "after": sample.ids[after_last:],
        }
    )


def _first_given(*ids: int | None) -> int | None:
    return next((id for id in ids if id is not None), None)
