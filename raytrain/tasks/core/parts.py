"""A model that is put together from several. The others are in subfolders of its own folder."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from raytrain.data.records import Encoded, Record
from raytrain.errors import InputError
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.task import Task


@dataclass(frozen=True)
class Part:
    """A loaded model that another one calls."""

    task: Task
    outputs_for: Callable[[Sequence[Encoded]], list[list[Any]]]

    def first_outputs(self, records: Sequence[Record]) -> np.ndarray:
        """Return one row for each record, such as its vector or its logits."""
        return np.stack([np.ravel(outputs[0]) for outputs in self.outputs_for(self.task.encode(records))])

    def predict(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        items = self.task.encode(records)
        return list(map(self.task.decode, items, self.outputs_for(items)))


class AssembledTask(CustomArchitecture):
    """A task whose model is not trained, but assembled from trained ones by a command."""

    how_to_assemble: str

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        raise InputError(cls.how_to_assemble)

    @abstractmethod
    def with_parts(self, folder: Path, open_part: Callable[[Path], Part]) -> Self:
        """Return this task with the other models, which are in subfolders of `folder`."""
