"""Tasks that know more than their records and their weights: a dictionary or a graph, and vectors of its entries."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from raytrain.config.data import KNOWLEDGE_KEYS, Data
from raytrain.config.job import Job
from raytrain.data.knowledge.base import Knowledge
from raytrain.data.preparation.labelled import records_of
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.models.hf import INDEX_FILE
from raytrain.tasks.core.capabilities import ModelFiles
from raytrain.tasks.core.task import Task

Records = Callable[[Task, Sequence[str]], Iterator[Record]]
"""Given a task and some splits, this yields the job's labelled records in them."""


@dataclasses.dataclass(frozen=True)
class KnowledgeTask(ModelFiles):
    """A task with a dictionary or a graph. Every folder of its model holds a copy."""

    Kind: ClassVar[type[Knowledge]]
    data_keys: ClassVar[tuple[str, ...]]
    """Those of `KNOWLEDGE_KEYS` that the task reads."""

    knowledge: Any = dataclasses.field(default=None, kw_only=True)
    """An instance of `Kind`."""

    @abstractmethod
    def read_knowledge(self, data: Data, records: Records) -> Knowledge:
        """Return what a job gives the task to know. Until then, `knowledge` is the starting model's, or None."""

    def knowing(self, knowledge: Knowledge | None) -> Self:
        return dataclasses.replace(self, knowledge=knowledge)

    def signature(self) -> Any:
        return [super().signature(), self.knowledge.digest]

    def save(self, folder: Path, config: Any) -> None:
        super().save(folder, config)
        self.knowledge.save(folder)

    def in_folder(self, folder: Path, config: Any) -> Self:
        knowledge = self.Kind.in_folder(folder)
        if knowledge is None:
            raise InputError(f"{folder} has no {self.Kind.FILE}, so it was not trained for this task.")
        return ModelFiles.in_folder(self.knowing(knowledge), folder, config)


def with_stored_knowledge(task: Task, folder: Path | None) -> Task:
    """Return any task with the knowledge in a model's folder."""
    return task.knowing(task.Kind.in_folder(folder)) if isinstance(task, KnowledgeTask) and folder else task


def with_knowledge(task: Task, job: Job, folder: Path | None) -> Task:
    """Return any task with the knowledge that a job gives it. `folder` is that of the job's model."""
    read = task.data_keys if isinstance(task, KnowledgeTask) else ()
    for key in KNOWLEDGE_KEYS:
        if getattr(job.data, key) and key not in read:
            raise InputError(f"The {job.task} task does not read data.{key}.")
    task = with_stored_knowledge(task, folder)
    if not isinstance(task, KnowledgeTask) or not job.trains:
        return task
    return task.knowing(task.read_knowledge(job.data, lambda parser, splits: records_of(job.data, parser, splits)))


def knowledge_of(task: Task) -> Knowledge | None:
    return task.knowledge if isinstance(task, KnowledgeTask) else None


@dataclasses.dataclass(frozen=True)
class IndexedTask(KnowledgeTask):
    """A task that answers by comparing a vector with those of its knowledge's entries, which its model computes.

    `decode` and `judge` need `index`. It is computed for each evaluation, and saved with the final model.
    """

    index: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    @property
    @abstractmethod
    def index_size(self) -> int:
        """The number of entries."""

    @abstractmethod
    def index_rows(self, model: Any, entries: range) -> np.ndarray:
        """Return a vector for each of these entries."""

    def with_index(self, index: np.ndarray) -> Self:
        return dataclasses.replace(self, index=index)

    def save(self, folder: Path, config: Any) -> None:
        super().save(folder, config)
        if self.index is not None:
            save_file({"vectors": self.index}, folder / INDEX_FILE)

    def in_folder(self, folder: Path, config: Any) -> Self:
        task = super().in_folder(folder, config)
        index = stored_index(folder)
        if index is None:
            return task
        if len(index) != task.index_size:
            raise InputError(f"{folder / self.Kind.FILE} has changed since the model was trained. Train it again.")
        return task.with_index(index)


def stored_index(folder: Path) -> np.ndarray | None:
    """Return the vectors in a model's folder, or None if it only stands in for a model that is not trained yet."""
    if not any(folder.glob("*.safetensors")):
        return None
    try:
        return load_file(folder / INDEX_FILE)["vectors"]
    except (OSError, SafetensorError, KeyError):
        raise InputError(f"{folder} has no readable {INDEX_FILE}.") from None
