"""Labelling the training examples with a teacher's soft targets, once, and reading them back.

The work is cut into blocks. Each is stored as a shard and then a JSON file, which marks the block as done.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.records import Encoded, Example
from raytrain.data.shards import Shard, Shards, ShardWriter
from raytrain.errors import TrainingError
from raytrain.inference.batching import outputs_for
from raytrain.inference.saved_model import SavedModel
from raytrain.storage import Location
from raytrain.tasks.core.capabilities import ScoredByReference
from raytrain.tasks.core.distillation import Distillation

_MAX_BLOCKS = 256
_MIN_CHUNKS_IN_A_BLOCK = 8

Label = Callable[[list[Encoded]], Iterator[Example]]


def chunks_by_block(chunks: int) -> list[range]:
    """Return the numbers of the chunks in each block, for a training split that has this many chunks."""
    size = max(_MIN_CHUNKS_IN_A_BLOCK, math.ceil(chunks / _MAX_BLOCKS))
    return [range(start, min(start + size, chunks)) for start in range(0, chunks, size)]


def missing_blocks(folder: Location, blocks: int) -> list[int]:
    """Return the numbers of the blocks that are not yet in the folder."""
    stored = set(folder.files())
    return [block for block in range(blocks) if f"{block}.json" not in stored]


def open_labelled(folder: Location, blocks: int) -> Shards:
    """Return the labelled examples in a folder that has all its blocks."""
    shards = [Shard(**(folder / f"{block}.json").read_json()) for block in range(blocks)]
    return Shards(folder.fetch(), shards)


class Labeller:
    """A function that labels the block of `examples` with a given number, and stores it in `folder`."""

    def __init__(self, label: Label, examples: Shards, folder: Location) -> None:
        self._label = label
        self._examples = examples
        self._folder = folder

    def __call__(self, block: int) -> int:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            with closing(ShardWriter(Path(scratch), str(block), most_bytes=math.inf)) as writer:
                for chunk in chunks_by_block(self._examples.chunks)[block]:
                    writer.add(list(self._label(self._examples.chunk(chunk))))
            (shard,) = writer.shards
            (self._folder / shard.file).upload(Path(scratch, shard.file))
        (self._folder / f"{block}.json").write_json(vars(shard))
        return block


def by_a_teacher(teacher: SavedModel, module: Any, student: Distillation, items: list[Encoded]) -> Iterator[Example]:
    """Yield the examples with a teacher's soft targets. `module` is its model, ready on its device."""
    task = teacher.task
    inputs = task.encode([student.teacher_input(item.record) for item in items])
    for item, teacher_input, outputs in zip(items, inputs, outputs_for(task, module, inputs, 32), strict=True):
        soft_targets = student.soft_targets(item, task, teacher_input, outputs)
        yield from _with_soft(item.examples, soft_targets, f"The teacher {teacher.name}")


def by_the_reference(task: ScoredByReference, model: Any, items: list[Encoded]) -> Iterator[Example]:
    """Yield the examples with the scores of the model that the run starts from."""
    examples = [example for item in items for example in item.examples]
    return _with_soft(examples, task.reference_scores(model, examples), "The starting model")


def _with_soft(examples: Sequence[Example], targets: Sequence[np.ndarray], source: str) -> Iterator[Example]:
    for example, soft in zip(examples, targets, strict=True):
        if not np.isfinite(soft).all():
            raise TrainingError(f"{source} gives outputs that are not finite.")
        yield example | {"soft": soft}
