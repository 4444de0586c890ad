"""Turns a table's columns into texts, labels and owners."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import numpy as np
import pandas as pd

from layers.data.datasets.arrays import Corpus, Passages
from layers.data.datasets.table_columns import joined_frames, labels_of, refuse, texts_of
from layers.data.datasets.table_settings import TableSettings


def read_texts(files: Sequence[Path], table: TableSettings) -> Corpus:
    frame, is_test = joined_frames(files, table)
    column = frame[table.text]
    refuse(column, column.isna(), "each row needs a text")
    texts = column.astype(str).str.strip()
    refuse(column, texts == "", "each row needs a text")
    labels, classes = labels_of(frame[table.label], table) if table.label else (None, [])
    if table.label:
        _refuse_swallowed_rows(texts, frame[table.label])

    def passages(rows: np.ndarray) -> Passages:
        return Passages(texts[rows].tolist(), None if labels is None else labels[rows].tolist())

    owners = texts_of(frame[table.owner][~is_test]).tolist() if table.owner else []
    return Corpus(passages(~is_test)._replace(owners=owners), passages(is_test), classes)


def _refuse_swallowed_rows(texts: pd.Series, labels: pd.Series) -> None:
    """A text may have several lines, but not such as end, or begin, with a cell that is a label."""
    names = "|".join(re.escape(str(label)) for label in labels.unique())
    pattern = rf"[,;\t|](?:{names})\n|\n(?:{names})[,;\t|](?! )"
    problem = (
        "a quote there does not close in its cell, and takes in the rows after it; write a quote "
        "as two, inside a quoted cell"
    )
    search = re.compile(pattern).search
    refuse(texts, texts.map(lambda text: "\n" in text and bool(search(text))), problem)
