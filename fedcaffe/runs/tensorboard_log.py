"""A run's metrics as TensorBoard logs."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from fedcaffe.runs.reader import Run

FOLDER = "tensorboard"


class TensorBoardLog:
    """It starts over from `metrics.csv`, so that no round is there twice after a crash."""

    def __init__(self, run: Run) -> None:
        from tensorboard.summary import Writer

        for file in (run.path / FOLDER).glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = Writer(str(run.path / FOLDER))
        self.add(run.metrics)

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:
            for name, value in row.items():
                if name != "round" and value is not None:
                    self._writer.add_scalar(name, value, row["round"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
