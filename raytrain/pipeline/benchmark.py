"""Score, size and speed of an export and of the models that it came from, on the same texts and the same cores."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from raytrain.data.labelled.shards import Shards
from raytrain.data.records import Record
from raytrain.errors import RaytrainError
from raytrain.inference.batching import BATCH_SIZE, outcomes_for, predictions_for
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.distillation import in_students_order
from raytrain.tasks.core.task import Scores, Task, is_exportable, outputs_of

TIMED_SECONDS = 1.0
_TIMED_CHUNKS = 8


@dataclass(frozen=True)
class BenchmarkedModel:
    task: Task
    module: Any
    megabytes: float

    @classmethod
    def of(cls, trained: SavedModel) -> "BenchmarkedModel":
        size = sum(file.stat().st_size for file in trained.running_files) / 1e6
        return cls(trained.task, trained.module("cpu"), size)

    def outcomes(self, split: Shards, between: Callable[[], None]) -> list[Any]:
        """Each model tokenizes the records for itself."""
        encoded = map(self.task.encode, _chunks(split, range(split.chunks)))
        judged = (outcomes_for(self.task, self.module, items, BATCH_SIZE, between) for items in encoded)
        return capabilities.settle(self.task, list(itertools.chain.from_iterable(judged)))

    def score(self, split: Shards, between: Callable[[], None]) -> Scores:
        return self.task.score(self.outcomes(split, between))

    def costs(self, split: Shards, between: Callable[[], None]) -> dict[str, float]:
        """From text to answer: the median for one text alone, and the rate in batches."""
        spaced = range(0, split.chunks, -(-split.chunks // _TIMED_CHUNKS))
        records = [record.unlabelled() for chunk in _chunks(split, spaced) for record in chunk]
        sample = records[:: -(-len(records) // 256)]
        alone = self._timed([[record] for record in sample[:: -(-len(sample) // 32)]], between)
        together = self._timed([sample], between)
        return {
            "megabytes": round(self.megabytes, 2),
            "latency_ms": round(1000 * statistics.median(alone), 3),
            "per_second": round(len(sample) / statistics.median(together), 1),
        }

    def _timed(self, calls: list[list[Record]], between: Callable[[], None]) -> list[float]:
        """All the calls, as often as time allows, so that slow models and fast ones are timed on the same texts."""
        seconds: list[float] = []
        while sum(seconds) < TIMED_SECONDS:
            for records in calls:
                between()
                began = time.perf_counter()
                predictions_for(self.task, self.module, records)
                seconds.append(time.perf_counter() - began)
        return seconds


def teacher_of(provenance: dict[str, Any], student: Task, warn: Callable[[str], None]) -> BenchmarkedModel | None:
    """The student's teacher, answering in the student's labels."""
    if not (parent := provenance.get("parents", {}).get("teacher")):
        return None
    try:
        trained = SavedModel.find(parent["source"])
        if trained.weights_digest() != parent["weights"]:
            raise RaytrainError(f"{parent['source']} is no longer the model that taught this one.")
        teacher = BenchmarkedModel.of(trained)
    except RaytrainError as error:
        warn(f"The teacher is left out of the comparison. {error}")
        return None
    if not (parent["columns"] and is_exportable(trained.task)):
        return teacher
    task = trained.task.with_outputs(outputs_of(student))
    return BenchmarkedModel(task, _Relabelled(teacher.module, torch.tensor(parent["columns"])), teacher.megabytes)


class _Relabelled:
    def __init__(self, module: Any, columns: torch.Tensor) -> None:
        self._module, self._columns, self.device = module, columns, module.device

    def __call__(self, **inputs: torch.Tensor) -> Any:
        logits = self._module(**inputs).logits
        rows = in_students_order(logits.flatten(0, -2), self._columns)
        return SimpleNamespace(logits=rows.unflatten(0, logits.shape[:-1]))


def _chunks(split: Shards, numbers: range) -> Iterator[list[Record]]:
    return ([item.record for item in split.chunk(number)] for number in numbers)
