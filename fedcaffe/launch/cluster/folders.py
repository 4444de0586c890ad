"""Run folders as bytes, so that no node needs a shared disk."""

from __future__ import annotations

from pathlib import Path
from typing import Dict, Sequence

from fedcaffe.nets.text_models import ADAPTER
from fedcaffe.runs import tensorboard_log
from fedcaffe.runs.checkpoint import CHECKPOINT
from fedcaffe.runs.files import LOCK, write_atomically
from fedcaffe.runs.reader import FINAL, REPORT, UPDATES

Files = Dict[str, bytes]

OUTPUTS = (
    UPDATES,
    "round_*.caffemodel",
    "*final.caffemodel",
    "*final.pt",
    "*report.html",
    "figures",
    ADAPTER,
)
"""No later round reads these."""
# Each of these says that what comes before it is complete.
_WRITTEN_LAST = ["", CHECKPOINT, FINAL, REPORT]
_LOCAL = (LOCK, "__pycache__", tensorboard_log.FOLDER)


def pack(folders: Sequence[Path], skipped: Sequence[str] = ()) -> list[Files]:
    """Each folder's files. Equal ones, such as a shared warm-up's checkpoint, are sent once."""
    contents: dict[bytes, bytes] = {}
    packed: list[Files] = [{} for _ in folders]
    for files, folder in zip(packed, folders):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            name = path.relative_to(folder).as_posix()
            if not any(
                Path(part).match(p) for part in name.split("/") for p in [*_LOCAL, *skipped]
            ):
                content = path.read_bytes()
                files[name] = contents.setdefault(content, content)
    return packed


def unpack(files: Files, folder: Path) -> None:
    for name in sorted(files, key=lambda n: _WRITTEN_LAST.index(n if n in _WRITTEN_LAST else "")):
        write_atomically(folder / name, files[name])
