"""A run's curves for TensorBoard.

The records are made here as bytes, because tensorboardX's own writers hand them to a thread. When that dies, as on a
full disk, its queue blocks for ever.
"""

import math
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

from raytrain.runs.callbacks import Callback
from raytrain.runs.events import Evaluated, Event, Resumed, Started, StepMetrics
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile

FOLDER = "tensorboard"

_PLOTTED = ("loss", "lr", "grad_norm", "workers")


class TensorBoardCallback(Callback):
    """Writes the training metrics and the dev scores to a new file in the run's `tensorboard` folder."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._file: GrowingFile | None = None
        self._must_restart = True

    def on_step(self, metrics: StepMetrics) -> None:
        self._plot(metrics.step, {f"train/{name}": getattr(metrics, name) for name in _PLOTTED})

    def on_event(self, event: Event) -> None:
        if isinstance(event, Evaluated):
            self._plot(event.step, {f"dev/{name}": value for name, value in event.metrics.items()})
        elif isinstance(event, Started | Resumed):
            self._must_restart = True

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def _plot(self, step: int, values: Mapping[str, float | None]) -> None:
        records = _scalars(step, values)
        if self._must_restart:
            records = _restart(step) + records
            self._must_restart = False
        if self._file is None:
            self._file = GrowingFile(self._run / new_file_name())
            records = header() + records
        self._file.append(records)


def new_file_name() -> str:
    """Return a name that sorts after those of earlier files, since TensorBoard reads them in that order."""
    return f"{FOLDER}/events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"


def header() -> bytes:
    return record(file_version="brain.Event:2")


def record(**fields: Any) -> bytes:
    """Return one record of an event file: the length and the content, each followed by its checksum."""
    from tensorboardX.proto import event_pb2  # `status` and `report` should not wait for this import
    from tensorboardX.record_writer import masked_crc32c

    event = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))


def _restart(step: int) -> bytes:
    """Return a record that makes TensorBoard forget what it has read from that step on."""
    return record(step=step, session_log={"status": "START"})


def _scalars(step: int, values: Mapping[str, float | None]) -> bytes:
    finite = {tag: value for tag, value in values.items() if value is not None and math.isfinite(value)}
    return record(step=step, summary={"value": [{"tag": tag, "simple_value": finite[tag]} for tag in finite]})
