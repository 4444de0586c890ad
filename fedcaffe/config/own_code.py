"""Decides where a study's own Python comes from, and how much of it a run folder may choose."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from fedcaffe.config import formats
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.loading import python_objects
from layers.loading.plugins import Choice
from layers.loading.settings import InputError
from layers.user_code import notebook, trust
from layers.user_code.finder import StoredCode
from layers.user_code.study import UserCode


def code_of(given: Sequence[Path | None], net: Path, others: Sequence[Path]) -> UserCode:
    """The code of a study with these solver and experiment files."""
    near = [path.parent.absolute() for path in given if path]
    run = next(filter(formats.is_run, near), None)
    # A run folder could name a net anywhere, so the modules beside that one do not count.
    near += [] if run else [net.parent.absolute()]
    folders = list(
        dict.fromkeys(folder.absolute() for folder in [*near, *others, Path(), *notebook.folders()])
    )
    if run is None:
        return UserCode(folders)
    return UserCode(folders, StoredCode.of(run, formats.read_info(run).get("origins", {})))


def admit_choices(code: UserCode, files: Mapping[str, Any], *given: Mapping[str, Any]) -> None:
    """Trust what the caller names. A run folder's `model` can call anything, so check it whole."""
    for text in _texts(given):
        if ":" in text:
            trust.remember(text.encode())
    model = files.get("model")
    name = model.get("name") if isinstance(model, dict) else model
    runs_remote_code = isinstance(model, dict) and model.get("remote_code")
    has_code = str(name) not in TEXT_MODELS or runs_remote_code
    if code.stored and model and has_code and not python_objects.is_handed(str(name)):
        code.finder.require_trusted(model_call(model), f"the model {json.dumps(model):.200}")


def model_call(model: Any) -> bytes:
    """A `model` setting as the record of trusted code knows it."""
    return json.dumps(model, sort_keys=True, default=str).encode()


def require_as_handed(code: UserCode, *given: Any) -> None:
    """Refuse a class or a module from Python, if other code under its name is what would run."""
    files = {}
    for value in _leaves(given):
        if callable(value) or isinstance(value, Choice):
            files.update(python_objects.files_of(value))
    with code:
        for name, file in files.items():
            code.finder.sources_of([name])
            found = code.finder.sources.get(name)
            if found and found.content != Path(file).read_bytes():
                raise InputError(
                    f"what was handed over comes from {file}, which differs from this run's "
                    f"{found.path}; leave it out to use the run's, or start a new run"
                )


def _texts(value: Any) -> Iterator[str]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, str))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
