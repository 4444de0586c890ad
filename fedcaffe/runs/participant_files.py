"""Keeps the participants' state in a run folder, a file for each.

A file's name has the round that wrote it, and the checkpoint lists the current ones. So a round
never overwrites what the last checkpoint needs.
"""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Iterable

import numpy as np

from fedcaffe.methods.state import MethodState
from fedcaffe.runs.files import replacing, stored_arrays
from fedcaffe.simulation.rounds.store import Kept, ParticipantStore, Place
from layers.loading.settings import InputError

FOLDER = "state"
_NAME = re.compile(r"(\w+)-(\d+)-(\d+)\.npz")


def names_of(store: ParticipantStore) -> list[str]:
    return [_name(place, kept) for place, kept in store.entries.items()]


def _name(place: Place, kept: Kept) -> str:
    return f"{place.owner}-{place.participant}-{kept.round}.npz"


def write_new(folder: Path, store: ParticipantStore, written: Iterable[str]) -> ParticipantStore:
    """Write the entries that are not yet `written`. It gives a store that reads the files."""
    known, entries = set(written), dict(store.entries)
    for place, kept in store.entries.items():
        path = folder / FOLDER / _name(place, kept)
        if path.name not in known:
            state = kept.load()
            with replacing(path) as stream:
                np.savez(stream, *state.values(), keys=json.dumps(list(state)))
            entries[place] = Kept(kept.round, partial(_read, path))
    return ParticipantStore(entries)


def remove_others(folder: Path, current: Iterable[str]) -> None:
    """Remove the files that a newer one has replaced, or that a crash has left behind."""
    present = {path.name for path in (folder / FOLDER).glob("*.npz")}
    for name in filter(_NAME.fullmatch, present - set(current)):
        (folder / FOLDER / name).unlink()


def open_store(folder: Path, names: Iterable[str]) -> ParticipantStore:
    entries = {}
    for name in names:
        path, parts = folder / FOLDER / name, _NAME.fullmatch(name)
        if not (parts and path.is_file()):
            raise InputError(f"{path}: is missing, and holds a participant's state; put it back")
        entries[Place(parts[1], int(parts[2]))] = Kept(int(parts[3]), partial(_read, path))
    return ParticipantStore(entries)


def _read(path: Path) -> MethodState:
    with stored_arrays(path, "; put the original back") as stored:
        keys = json.loads(str(stored["keys"]))
        return {key: stored[f"arr_{index}"] for index, key in enumerate(keys)}
