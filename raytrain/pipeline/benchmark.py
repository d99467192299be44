"""Score, size and speed of an export and of the models that it came from, on the same texts and the same cores."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from raytrain.data.records import Record
from raytrain.data.shards import Shards
from raytrain.errors import RaytrainError
from raytrain.inference.batching import BATCH_SIZE, outcomes_for, predictions_for
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.distillation import in_students_order
from raytrain.tasks.core.task import Scores, Task, is_exportable, outputs_of

TIMED_SECONDS = 1.0
_TIMED_CHUNKS = 8
_TEXTS_TIMED_TOGETHER = 256
_TEXTS_TIMED_ALONE = 32

T = TypeVar("T")


@dataclass(frozen=True)
class BenchmarkedModel:
    """A model to measure on the CPU. Each method calls `progress` between batches."""

    task: Task
    module: Any
    megabytes: float

    @classmethod
    def of(cls, model: SavedModel) -> "BenchmarkedModel":
        size = sum(file.stat().st_size for file in model.running_files) / 1e6
        return cls(model.task, model.module("cpu"), size)

    def outcomes(self, split: Shards, progress: Callable[[], None]) -> list[Any]:
        """Return the outcome of each record, which this model tokenizes for itself."""
        encoded = map(self.task.encode, _chunks(split, range(split.chunks)))
        judged = (outcomes_for(self.task, self.module, items, BATCH_SIZE, progress) for items in encoded)
        return capabilities.settle(self.task, list(itertools.chain.from_iterable(judged)))

    def score(self, split: Shards, progress: Callable[[], None]) -> Scores:
        return self.task.score(self.outcomes(split, progress))

    def costs(self, split: Shards, progress: Callable[[], None]) -> dict[str, float]:
        """Return the size, and the speed from text to answer: the median for one text, and the rate in batches."""
        spaced = _spaced(range(split.chunks), _TIMED_CHUNKS)
        records = [record.unlabelled() for chunk in _chunks(split, spaced) for record in chunk]
        sample = _spaced(records, _TEXTS_TIMED_TOGETHER)
        alone = self._timed([[record] for record in _spaced(sample, _TEXTS_TIMED_ALONE)], progress)
        together = self._timed([sample], progress)
        return {
            "megabytes": round(self.megabytes, 2),
            "latency_ms": round(1000 * statistics.median(alone), 3),
            "per_second": round(len(sample) / statistics.median(together), 1),
        }

    def _timed(self, calls: list[list[Record]], progress: Callable[[], None]) -> list[float]:
        """Time all the calls, as often as time allows, so that slow and fast models are timed on the same texts."""
        seconds: list[float] = []
        while sum(seconds) < TIMED_SECONDS:
            for records in calls:
                progress()
                began = time.perf_counter()
                predictions_for(self.task, self.module, records)
                seconds.append(time.perf_counter() - began)
        return seconds


def teacher_of(provenance: dict[str, Any], student: Task, warn: Callable[[str], None]) -> BenchmarkedModel | None:
    """Return the student's teacher, answering in the student's labels, or None if it had none or that is gone."""
    parent = provenance.get("parents", {}).get("teacher")
    if not parent:
        return None
    try:
        saved = SavedModel.find(parent["source"])
        if saved.weights_digest() != parent["weights"]:
            raise RaytrainError(f"{parent['source']} is no longer the model that taught this one.")
        teacher = BenchmarkedModel.of(saved)
    except RaytrainError as error:
        warn(f"The teacher is left out of the comparison. {error}")
        return None
    if not (parent["columns"] and is_exportable(saved.task)):
        return teacher
    task = saved.task.with_outputs(outputs_of(student))
    return BenchmarkedModel(task, _Relabelled(teacher.module, torch.tensor(parent["columns"])), teacher.megabytes)


class _Relabelled:
    """A teacher whose logits are put in the order of its student's labels."""

    def __init__(self, module: Any, columns: torch.Tensor) -> None:
        self._module = module
        self._columns = columns
        self.device = module.device

    def __call__(self, **inputs: torch.Tensor) -> Any:
        logits = self._module(**inputs).logits
        rows = in_students_order(logits.flatten(0, -2), self._columns)
        return SimpleNamespace(logits=rows.unflatten(0, logits.shape[:-1]))


def _spaced(items: Sequence[T], most: int) -> list[T]:
    """Return at most this many items, evenly spaced."""
    return list(items[:: math.ceil(len(items) / most)])


def _chunks(split: Shards, numbers: Iterable[int]) -> Iterator[list[Record]]:
    return ([item.record for item in split.chunk(number)] for number in numbers)
