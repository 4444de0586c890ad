"""Plays as Tiny Shakespeare has them: a speaker and a colon, the speech, and a blank line."""

from __future__ import annotations

import re
from pathlib import Path

from layers.data.datasets.arrays import Corpus, Found, Passages
from layers.loading.settings import InputError

FILE = "input.txt"
_TESTED_EVERY = 10


def find(place: Path) -> Found | None:
    file = place if place.is_file() else place / FILE
    return Found(place, [file], lambda resize: _read(file), "speeches") if file.is_file() else None


def _read(file: Path) -> Corpus:
    """Every tenth speech is for testing."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file}: not UTF-8 text; save it as that") from error
    speeches = []
    for block in re.split(r"\n\s*\n", text.strip()):
        heading, _, speech = block.strip().partition("\n")
        if not heading.rstrip().endswith(":"):
            raise InputError(
                f"{file}: a speech must begin with a line that has its speaker and a colon, and "
                f"one begins with {heading!r:.60}. For other texts, set the data layer's table.text"
            )
        if speech:
            speaker = heading.rstrip()[:-1].strip().upper()  # The text has both NURSE and Nurse.
            speeches.append((speaker, speech))
    test = [speech for _, speech in speeches[_TESTED_EVERY - 1 :: _TESTED_EVERY]]
    del speeches[_TESTED_EVERY - 1 :: _TESTED_EVERY]
    speakers, train = [each[0] for each in speeches], [each[1] for each in speeches]
    return Corpus(Passages(train, None, speakers), Passages(test, None))
