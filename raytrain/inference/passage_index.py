"""The passages that a search looks through. They lie in its `library` folder, with their vectors and a retriever."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outputs_for
from raytrain.inference.saved_model import SavedModel

FOLDER = "library"
FILE = "passages.arrow"


class Passage(NamedTuple):
    """A passage is a stretch of a document that is searched as a unit."""

    source: str
    start: int
    """This counts the characters of the document that come before the passage."""
    text: str


class PassageIndex:
    """An index searches passages exactly, by comparing a question with every one."""

    def __init__(self, folder: Path) -> None:
        try:
            with pa.memory_map(str(folder / FOLDER / FILE)) as file:
                self._table = pa.ipc.open_file(file).read_all()
        except (OSError, pa.ArrowException):
            raise InputError(f"{folder} has no readable {FOLDER}/{FILE}. Make one with `raytrain index`.") from None
        self._vectors = self._table["vector"].combine_chunks().values.to_numpy().reshape(len(self._table), -1)
        self._retriever = SavedModel.open(folder / FOLDER, str(folder / FOLDER))
        self._module = self._retriever.module("cpu")

    def __getitem__(self, number: int) -> Passage:
        return Passage(*(self._table[name][number].as_py() for name in Passage._fields))

    def nearest(self, questions: Sequence[str], count: int) -> list[list[tuple[int, float]]]:
        """Return, for each question, the numbers of the best passages, each with its logit."""
        found = []
        for vector in embed(self._retriever, self._module, questions):
            logits = self._vectors @ vector / self._retriever.task.options.temperature
            best = np.argsort(-logits, kind="stable")[:count]
            found.append(list(zip(best.tolist(), logits[best].tolist(), strict=True)))
        return found


def embed(retriever: SavedModel, module: Any, texts: Iterable[str]) -> np.ndarray:
    """Return the retriever's vector for each text."""
    items = retriever.task.encode([Record(text) for text in texts])
    return np.concatenate([outputs[0] for outputs in outputs_for(retriever.task, module, items, BATCH_SIZE)])


def write_passages(folder: Path, passages: Sequence[Passage], vectors: np.ndarray) -> None:
    """Write the passages and their vectors into a search's folder."""
    columns = {name: [getattr(passage, name) for passage in passages] for name in Passage._fields}
    table = pa.table(columns | {"vector": pa.FixedSizeListArray.from_arrays(vectors.flatten(), vectors.shape[1])})
    with pa.ipc.new_file(str(folder / FOLDER / FILE), table.schema) as writer:
        writer.write_table(table)
