"""The user's modules that a run names, and the other files that their code reads."""

from __future__ import annotations

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

from fedcaffe.config.project import ProjectFiles
from fedcaffe.nets.text_models import HuggingFace
from fedcaffe.runs.reader import Run
from layers.loading.settings import InputError
from layers.text import hub
from layers.user_code import installed
from layers.user_code.finder import Source
from layers.user_code.reads import changed_files, checksum

_WITH_OPTIONS = tuple(
    "model. defence. client. repair. attack.method. attack.sending. server_optimizer.".split()
)
_NOT_PLUGINS = ("model.name", ".dataset")


def _named_modules(settings: Mapping[str, Any]) -> dict[str, str]:
    """By the key that names it, each module that the flat settings name as `module:member`."""
    chosen = {key: each for key, each in settings.items() if key.endswith((".name", ".dataset"))}
    if "defence.0.name" in chosen:
        del chosen["defence.name"]  # It only joins the entries' names.
    for index, training in enumerate(settings.get("attack.training") or ()):
        chosen[f"attack.training.{index}"] = training.get("name")
    return {key: str(name).partition(":")[0] for key, name in chosen.items() if ":" in str(name)}


def own_modules(project: ProjectFiles, settings: Mapping[str, Any]) -> dict[str, Source]:
    """The user's modules that the run names, and those of theirs that they import, by path."""
    names = [*_named_modules(settings).values()]
    names += [layer.python_param.module for layer in project.net.message.layer]
    with project.code as code:
        return code.finder.sources_of(names)


def module_checksums(project: ProjectFiles, settings: Mapping[str, Any]) -> dict[str, str]:
    """Flat settings for those modules, for packages that give plug-ins, and a model's folder."""
    found = {path: checksum(each.content) for path, each in own_modules(project, settings).items()}
    for key, module in _named_modules(settings).items():
        top = module.partition(".")[0]
        if top not in installed.OURS and not key.endswith(_NOT_PLUGINS):
            with project.code:
                if installed.is_library(top) and (package := _package_checksum(top)):
                    found[f"{top} (installed)"] = package
    model = project.experiment.model
    if isinstance(model, HuggingFace) and (edition := hub.edition(model.id)):
        found["pretrained model"] = _folder_checksum(model.id, edition)
    return {f"modules.{name}": each for name, each in found.items()}


@lru_cache(maxsize=4)
def _folder_checksum(folder: str, edition: object) -> str:
    files = sorted(file for file in Path(folder).iterdir() if file.is_file())
    return checksum(repr([(file.name, checksum(file.read_bytes())) for file in files]).encode())


@lru_cache(maxsize=None)
def _package_checksum(top: str) -> str | None:
    spec = find_spec(top)
    if spec is None or not spec.origin:
        return None
    root = Path(spec.origin)
    files = sorted(root.parent.rglob("*.py")) if spec.submodule_search_locations else [root]
    return checksum(b"".join(file.read_bytes() for file in files))


def files_read(project: ProjectFiles, settings: Mapping[str, Any]) -> dict[str, str]:
    """What the user's code has read so far, but for its stored modules, with checksums."""
    stored = {source.path for source in own_modules(project, settings).values()}
    reads = project.code.finder.reads
    if project.code.is_needed:
        options = (value for key, value in settings.items() if key.startswith(_WITH_OPTIONS))
        reads.note_named(map(str, options), [Path()])
    return {path: each for path, each in reads.checksums().items() if path not in stored}


def require_same_files(run: Run, project: ProjectFiles, remedy: str) -> None:
    """Refuse to go on with a run whose code would now read something else."""
    recorded = run.info.get("reads", {}) if project.code.is_needed else {}
    if changed := changed_files(recorded, files_read(project, run.settings)):
        raise InputError(
            f"{run.path}: its code read {', '.join(changed)}, which has changed or is gone; put "
            f"the original back, or {remedy}"
        )
