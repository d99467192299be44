"""The files of a run that grow: `metrics.jsonl`, `events.jsonl` and TensorBoard's."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from raytrain.storage import Location
from raytrain.storage.local import naming_failures
from raytrain.storage.location import without_nan

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"

Line = dict[str, Any]


def read_lines(file: Location) -> list[Line]:
    """Of a log that may still be growing."""
    return [json.loads(line) for line in (file.read() or b"").splitlines(keepends=True) if line.endswith(b"\n")]


class Logs:
    """On a disk they are appended to in place. S3 cannot append, so there they grow locally and are uploaded."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self.folder = run.path or Path(tempfile.mkdtemp(prefix="raytrain-"))
        self._uploaded: dict[str, int] = {}
        self._board: SummaryWriter | None = None
        with naming_failures("write", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in (METRICS, EVENTS):
                if run.path is None:
                    (self.folder / name).write_bytes((run / name).read() or b"")
                (self.folder / name).touch()
                self._cut(name, None)

    @property
    def size(self) -> int:
        return (self.folder / METRICS).stat().st_size

    def lines(self, name: str) -> Iterator[Line]:
        with (self.folder / name).open("rb") as stream:
            yield from map(json.loads, stream)

    def append(self, name: str, line: Line) -> None:
        with naming_failures("write", self.folder / name), (self.folder / name).open("a") as stream:
            stream.write(json.dumps(without_nan(line)) + "\n")

    def plot(self, step: int, values: dict[str, float]) -> None:
        # `purge_step` makes TensorBoard forget the steps that a resumed run does again.
        self._board = self._board or SummaryWriter(str(self.folder / "tensorboard"), purge_step=step, flush_secs=5)
        for tag, value in values.items():
            if math.isfinite(value):
                self._board.add_scalar(tag, value, step)

    def roll_back(self, step: int) -> None:
        """Drop the lines of later steps."""
        self._cut(METRICS, step)
        self._close_board()
        self._uploaded.pop(METRICS, None)

    def flush(self) -> None:
        if self._run.path is not None:
            return
        for file in sorted(self.folder.rglob("*")):
            name, size = str(file.relative_to(self.folder)), file.stat().st_size
            if file.is_file() and self._uploaded.get(name) != size:
                (self._run / name).write(file.read_bytes())
                self._uploaded[name] = size

    def close(self) -> None:
        self._close_board()
        if self._run.path is None:
            shutil.rmtree(self.folder)

    def finish(self) -> None:
        self._close_board()
        self.flush()

    def _close_board(self) -> None:
        if self._board:
            self._board.close()
        self._board = None

    def _cut(self, name: str, last_step: int | None) -> None:
        """A driver that was killed may also have left half a line."""
        with (self.folder / name).open("rb+") as stream:
            length = 0
            for line in stream:
                if not line.endswith(b"\n") or (last_step is not None and json.loads(line)["step"] > last_step):
                    break
                length += len(line)
            stream.truncate(length)
