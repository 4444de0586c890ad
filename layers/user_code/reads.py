"""The files that a study's own code reads, such as pretrained weights, each with a checksum."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from layers.cache_folder import cache_folder
from layers.user_code.installed import is_library_file

_SYSTEM = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/lib/", "/usr/share/")
# Compiled libraries open these without telling Python, so they are looked for by name.
_OPENED_UNSEEN = tuple(
    ".arrow .caffemodel .feather .h5 .hdf5 .jpg .onnx .parquet .png .pt .safetensors".split()
)
_listeners: list[Callable[[str, bool], None] | None] = []


def checksum(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"


def file_checksum(path: str | Path) -> str | None:
    """A file's checksum, or None if it is no file."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return _file_checksum(os.path.abspath(path), (status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _file_checksum(path: str, status: object) -> str:
    digest = hashlib.sha256()
    with listening(None), open(path, "rb") as stream:
        for piece in iter(lambda: stream.read(2**20), b""):
            digest.update(piece)
    return f"sha256:{digest.hexdigest()[:16]}"


class Reads:
    """The files that have been read, and not written: what code writes is its output."""

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}
        self._written: set[str] = set()

    def checksums(self) -> dict[str, str]:
        """By absolute path, each as it was when first read."""
        return {path: each for path, each in self._checksums.items() if path not in self._written}

    def wrote(self, path: str) -> bool:
        return path in self._written

    def note(self, path: str, writes: bool = False) -> None:
        path = os.path.abspath(path)
        if writes:
            self._written.add(path)
        elif path not in self._checksums and _is_input(path):
            self._checksums[path] = str(file_checksum(path))

    def note_module(self, path: str, content: bytes) -> None:
        self._checksums.setdefault(path, checksum(content))

    def note_named(self, texts: Iterable[str], folders: Iterable[Path]) -> None:
        """Note the files among these strings that would be opened unseen."""
        names = [text for text in texts if text.lower().endswith(_OPENED_UNSEEN)]
        for folder in folders:
            for name in names:
                self.note(os.path.join(folder, os.path.expanduser(name)))

    def outside(self, folder: Path) -> Reads:
        """Without the files in a folder."""
        kept = Reads()
        kept._written = {path for path in self._written if folder not in Path(path).parents}
        for path in (path for path in self._checksums if folder not in Path(path).parents):
            kept._checksums[path] = self._checksums[path]
        return kept

    def add(self, other: Reads) -> None:
        self._checksums = {**other._checksums, **self._checksums}
        self._written |= other._written


def _is_input(path: str) -> bool:
    is_kept_by_others = path.startswith((*_SYSTEM, f"{cache_folder()}{os.sep}"))
    is_ours = path.startswith(_our_packages())
    is_library = is_ours or path.endswith(".pyc") or is_library_file(path)
    return os.path.isfile(path) and not (is_kept_by_others or is_library)


@lru_cache(maxsize=None)
def _our_packages() -> tuple[str, ...]:
    root = Path(__file__).absolute().parents[2]
    return tuple(f"{root / name}{os.sep}" for name in ("fedcaffe", "layers"))


def changed_files(recorded: Mapping[str, str], known: Mapping[str, str]) -> list[str]:
    """Which of the `recorded` files now differ. Those `known` to be read may lie elsewhere."""
    changed = []
    for path, before in recorded.items():
        moved = [other for other in known.keys() - recorded if Path(other).name == Path(path).name]
        if before not in map(file_checksum, moved if moved and path not in known else [path]):
            changed.append(path)
    return changed


@contextmanager
def listening(listener: Callable[[str, bool], None] | None) -> Iterator[None]:
    """Tell the listener of each file that Python opens, and whether to write. None pauses that."""
    if listener:
        _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@lru_cache(maxsize=None)  # A hook cannot be removed, so there is one for the whole process.
def _install() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listeners and (listener := _listeners[-1]):
        path, _, flags = arguments
        if not isinstance(path, int):
            listener(os.fsdecode(path), bool(flags & (os.O_WRONLY | os.O_RDWR)))
