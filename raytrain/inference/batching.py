"""Running a model on encoded records, in batches of similar length."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from raytrain.data.records import Encoded, Record
from raytrain.data.samplers import group_by_length
from raytrain.errors import InputError
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation
from raytrain.tasks.core.knowledge import IndexedTask
from raytrain.tasks.core.sequence import SequenceTask
from raytrain.tasks.core.task import Task

BATCH_SIZE = 16
_INDEX_BATCH = 128


def outputs_for(
    task: Task, model: Any, items: Sequence[Encoded], batch_size: int, before_batch: Callable[[], None] = lambda: None
) -> list[list[Any]]:
    """Return, for each record, the model's output for each of its examples."""
    examples = [example for item in items for example in item.examples]
    outputs: dict[int, Any] = {}
    if isinstance(task, Generation):
        batches = task.batches(model, examples, batch_size)
    else:
        batches = group_by_length([len(each["input_ids"]) for each in examples], batch_size)
    with torch.no_grad():
        for positions in batches:
            before_batch()
            outputs.update(zip(positions, task.infer(model, [examples[n] for n in positions]), strict=True))
    ordered = (outputs[position] for position in range(len(examples)))
    return [[next(ordered) for _ in item.examples] for item in items]


def outcomes_for(
    task: Task, model: Any, items: Sequence[Encoded], batch_size: int, before_batch: Callable[[], None] = lambda: None
) -> list[Any]:
    """Return, for each labelled record, what the task's `score` needs to know of it."""
    task = with_index(task, model)
    return list(map(task.judge, items, outputs_for(task, model, items, batch_size, before_batch)))


def index_batches(task: Task) -> list[range]:
    """Return the entries whose vectors the task still lacks, in batches. Most tasks need none."""
    if not isinstance(task, IndexedTask) or task.index is not None:
        return []
    starts = range(0, task.index_size, _INDEX_BATCH)
    return [range(start, min(start + _INDEX_BATCH, task.index_size)) for start in starts]


def with_index(task: Task, model: Any) -> Task:
    """Return the task with any vectors that it needs of this model, which must be in evaluation mode."""
    batches = index_batches(task)
    if not batches:
        return task
    assert isinstance(task, IndexedTask)
    with torch.no_grad():
        return task.with_index(np.concatenate([task.index_rows(model, entries) for entries in batches]))


def embed(retriever: Task, model: Any, texts: Iterable[str]) -> np.ndarray:
    """Return a vector for each text, from a model for retrieval."""
    items = retriever.encode([Record(text) for text in texts])
    return np.concatenate([outputs[0] for outputs in outputs_for(retriever, model, items, BATCH_SIZE)])


def predictions_for(
    task: Task, model: Any, records: Sequence[Record], probabilities: bool = False
) -> list[dict[str, Any]]:
    """Return the prediction for each record."""
    items = task.encode(records)
    decode = functools.partial(_with_probabilities, task) if probabilities else task.decode
    return list(map(decode, items, outputs_for(task, model, items, BATCH_SIZE)))


def has_probabilities(task: Task) -> bool:
    """Return whether this task has a probability for each label."""
    return isinstance(task, SequenceTask) and task.function != "none"


def check_probabilities(task: Task) -> None:
    if not has_probabilities(task):
        raise InputError(
            "Only a model that gives labels to a whole text, as in classification, multi_label and prompted, has a "
            "probability for each. Entities, answers and choices come with their scores as it is."
        )


def _with_probabilities(task: Task, item: Encoded, outputs: Sequence[Any]) -> dict[str, Any]:
    """Add to a prediction the scores that a service would give, in the order of the model's labels."""
    reply = capabilities.reply(task, item, outputs, capabilities.parameters_class(task)())
    scores = {each["label"]: each["score"] for each in reply}
    return task.decode(item, outputs) | {"probabilities": {label: scores[label] for label in task.labels}}
