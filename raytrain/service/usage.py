"""Who has held the cluster over time, in `.queue/usage/DAY.jsonl`, and what each owner's runs add up to."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrain.service.listing import ListedRun
from raytrain.service.queue import Queue
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.location import parse_json

if TYPE_CHECKING:
    from raytrain.service.cluster_view import ClusterView

SAMPLE_SECONDS = 60
"""A sample is taken at each change, and this often in any case. A longer gap means that no scheduler was watching."""
OUTSIDE = "outside the queue"

_FLUSH_SECONDS = 15
_DAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Sample:
    """Who held the cluster from one moment on."""

    time: float
    unit: str
    """`GPUs` if the cluster has or can have any, and otherwise `CPUs`."""
    total: float
    held: list[tuple[str, str, float]]
    """Each holder's name, its owner, and how much it held."""


@dataclass(frozen=True)
class OwnerUsage:
    """The totals of one owner's runs and sweeps."""

    owner: str
    runs: int
    workers: int
    """How many they have now."""
    worker_hours: float
    cost: float | None


def usage_by_owner(runs: Iterable[ListedRun]) -> list[OwnerUsage]:
    """Return each owner's totals, with the heaviest user first."""
    by_owner = defaultdict(list)
    for run in runs:
        by_owner[run.owner].append(run)
    totals = []
    for owner, own in by_owner.items():
        costs = [run.cost for run in own if run.cost is not None]
        hours = round(sum(run.worker_hours for run in own), 6)
        workers = sum(run.workers for run in own)
        totals.append(OwnerUsage(owner, len(own), workers, hours, round(sum(costs), 4) if costs else None))
    return sorted(totals, key=lambda each: (-each.worker_hours, each.owner))


def samples_since(queue: Queue, start: float) -> Iterator[Sample]:
    """Yield the samples from a time on, in order. A line that a dying scheduler left unfinished is skipped."""
    for day in range(int(start // _DAY_SECONDS), int(time.time() // _DAY_SECONDS) + 1):
        for line in (_file_of(queue, day * _DAY_SECONDS).read() or b"").splitlines():
            keys = parse_json(line)
            if isinstance(keys, dict) and keys.get("time", 0) >= start:
                yield Sample(keys["time"], keys["unit"], keys["total"], keys["held"])


class UsageLog:
    """The scheduler's writer of samples."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._file: GrowingFile | None = None
        self._last: object = None
        self._sampled_at = self._flushed_at = float("-inf")

    def record(self, view: "ClusterView", now: float) -> None:
        unit = "GPUs" if view.capacity.has_gpus or any(node.gpus for node in view.nodes.values()) else "CPUs"
        held: dict[tuple[str, str], float] = defaultdict(float)
        for each in view.holdings:
            held[each.holder, each.owner if each.queued else OUTSIDE] += getattr(each.resources, unit.lower())
        sample = {
            "unit": unit,
            "total": sum(getattr(node, unit.lower()) for node in view.nodes.values()),
            "held": [[*holder, round(amount, 3)] for holder, amount in sorted(held.items()) if amount],
        }
        if sample != self._last or now - self._sampled_at >= SAMPLE_SECONDS:
            self._last = sample
            self._sampled_at = now
            self._todays_file().append(json.dumps({"time": round(time.time(), 2)} | sample).encode() + b"\n")
        if now - self._flushed_at > _FLUSH_SECONDS:
            self._flushed_at = now
            self.flush()

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def _todays_file(self) -> GrowingFile:
        today = _file_of(self._queue, time.time())
        if self._file is None or self._file.file != today:
            self.flush()
            self._file = GrowingFile(today)
            if self._file.size:
                self._file.append(b"\n")  # the last scheduler may have died in the middle of a line
        return self._file


def _file_of(queue: Queue, moment: float) -> Location:
    return queue.folder / "usage" / f"{time.strftime('%Y-%m-%d', time.gmtime(moment))}.jsonl"
