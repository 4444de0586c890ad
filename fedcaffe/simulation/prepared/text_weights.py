"""Refuses weights of the right shapes that were trained for other tokens, classes or adapters."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator, Mapping

from fedcaffe.config.formats import INFO
from fedcaffe.nets.text_models import ADAPTER, ADAPTER_CONFIG, VOCABULARY
from fedcaffe.nets.workload import Workload
from layers.data.batches import Source
from layers.data.datasets.arrays import Dataset
from layers.loading.settings import InputError

_SCALING = {"r": "model.lora.rank", "lora_alpha": "model.lora.alpha"}


def require_same_meaning(weights: Path, workload: Workload) -> None:
    """The files beside the weights tell, where they lie in a run's folder or an adapter's."""
    if workload.architecture is None or not workload.train.tokens:
        return
    is_adapter = weights.with_name(ADAPTER_CONFIG).is_file()
    adapter = weights.parent if is_adapter else weights.parent / ADAPTER
    differences = [
        *_of_the_data(adapter.parent, Source(workload.train.data, training=True).dataset),
        *_of_the_adapters(adapter, workload.architecture.adapter_files),
    ]
    if differences:
        raise InputError(f"{weights}: was trained with {'; and with '.join(differences)}")


def _of_the_data(run: Path, dataset: Dataset) -> Iterator[str]:
    file, info = run / VOCABULARY, _read(run / INFO)
    if info and file.is_file() and file.read_text() != dataset.arrays.vocabulary:
        yield f"another vocabulary, which layers.data.text.tokenizer={file} takes"
    classes = info.get("names", {}).get("classes")
    if classes and classes != list(dataset.arrays.names.classes):
        yield f"other classes, which layers.data.text.classes must list: {classes!r:.200}"


def _of_the_adapters(folder: Path, files: Mapping[str, str]) -> Iterator[str]:
    stored = _read(folder / ADAPTER_CONFIG)
    if not (stored and files):
        return
    wanted = json.loads(files[ADAPTER_CONFIG])
    for key in (key for key in _SCALING if stored.get(key) != wanted[key]):
        yield f"{_SCALING[key]}={stored.get(key)}"
    # A model's folder may have moved.
    trained, given = (str(each.get("base_model_name_or_path")) for each in (stored, wanted))
    if Path(trained).name != Path(given).name:
        yield f"model.id={trained}"


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file}: cut off or damaged ({error})") from error
