"""What a search looks through: the `library` in its folder, which has a retriever, and passages with their vectors."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outputs_for
from raytrain.inference.saved_model import SavedModel

FOLDER, FILE = "library", "passages.arrow"


class Passage(NamedTuple):
    source: str
    start: int
    """In characters of its document."""
    text: str


class PassageIndex:
    """The search is exact: a question is compared with every passage."""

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
        """For each question, the numbers of the best passages, each with its logit."""
        found = []
        for vector in embed(self._retriever, self._module, questions):
            logits = self._vectors @ vector / self._retriever.task.options.temperature
            best = np.argsort(-logits, kind="stable")[:count]
            found.append(list(zip(best.tolist(), logits[best].tolist(), strict=True)))
        return found


def embed(retriever: SavedModel, module: Any, texts: Iterable[str]) -> np.ndarray:
    items = retriever.task.encode([Record(text) for text in texts])
    return np.concatenate([outputs[0] for outputs in outputs_for(retriever.task, module, items, BATCH_SIZE)])


def write_passages(folder: Path, passages: Sequence[Passage], vectors: np.ndarray) -> None:
    columns = dict(zip(Passage._fields, map(list, zip(*passages, strict=True)), strict=True))
    table = pa.table(columns | {"vector": pa.FixedSizeListArray.from_arrays(vectors.flatten(), vectors.shape[1])})
    with pa.ipc.new_file(str(folder / FOLDER / FILE), table.schema) as writer:
        writer.write_table(table)
