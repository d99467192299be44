"""The files of a run that grow: `metrics.jsonl`, `events.jsonl`, TensorBoard's and Ray's."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from raytrain.runs import tensorboard
from raytrain.runs.jsonl import Line, backwards, each_line
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.local import naming_failures, scratch_folder
from raytrain.storage.location import without_nan

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
_RAY_LOG = "ray.log"


def read_lines(file: Location) -> list[Line]:
    """All the lines of a log at once. For a long one, `each_line` needs less memory."""
    return list(each_line(file))


class Logs:
    """Opening them reads only their ends, so it takes no longer for a long run than for a short one."""

    def __init__(self, run: Location) -> None:
        self._run, self._closing = run, ExitStack()
        self._lines = {name: GrowingFile(run / name) for name in (METRICS, EVENTS)}
        self._board: GrowingFile | None = None
        self._plotting = False
        self._ray_copy, self._ray_bytes_copied = GrowingFile(run / _RAY_LOG), 0
        self.ray_log = (run.path or self._closing.enter_context(scratch_folder())) / _RAY_LOG
        for log in self._lines.values():  # a driver that was killed may have left half a line
            log.truncate(next((end for end, _ in backwards(log)), 0))
            if run.path and not log.size:
                log.file.write_from(0, b"")  # so that it can be followed from the start

    @property
    def size(self) -> int:
        return self._lines[METRICS].size

    def latest_first(self, name: str) -> Iterator[Line]:
        return (line for _, line in backwards(self._lines[name], quietly=True))

    def append(self, name: str, line: Line) -> None:
        self._lines[name].append(json.dumps(without_nan(line)).encode() + b"\n")

    def plot(self, step: int, values: Mapping[str, float | None]) -> None:
        records = tensorboard.scalars(step, values)
        if not self._plotting:
            records = tensorboard.restart(step) + records
        if self._board is None:
            self._board, records = GrowingFile(self._run / tensorboard.new_file_name()), tensorboard.header() + records
        self._plotting = True
        self._board.append(records)

    def roll_back(self, step: int) -> None:
        """Drop the lines of later steps."""
        log = self._lines[METRICS]
        log.truncate(next((end for end, line in backwards(log, quietly=True) if line["step"] <= step), 0))
        self._plotting = False

    def flush(self) -> None:
        """Store all that has been logged, so that it outlasts the loss of this machine or of its power."""
        for log in filter(None, [*self._lines.values(), self._board]):
            log.flush()
        if self._run.path is None and self.ray_log.is_file():
            with naming_failures("read", self.ray_log), self.ray_log.open("rb") as stream:
                stream.seek(self._ray_bytes_copied)
                self._ray_copy.append(stream.read())
                self._ray_bytes_copied = stream.tell()
            self._ray_copy.flush()

    def close(self) -> None:
        self._closing.close()
