"""The passages that a search looks through, with their vectors. They are kept in the model folder's `library`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raytrain.errors import InputError

FOLDER = "library"
"""The subfolder that holds the passages and the retriever."""
FILE = "passages.arrow"


class Passage(NamedTuple):
    """A part of a document, which starts at the document's character `start`."""

    source: str
    start: int
    text: str


class PassageIndex:
    """An exact index: a question is compared with every passage."""

    def __init__(self, folder: Path) -> None:
        try:
            with pa.memory_map(str(folder / FOLDER / FILE)) as file:
                self._table = pa.ipc.open_file(file).read_all()
        except (OSError, pa.ArrowException):
            raise InputError(f"{folder} has no readable {FOLDER}/{FILE}. Make one with `raytrain index`.") from None
        self._vectors = self._table["vector"].combine_chunks().values.to_numpy().reshape(len(self._table), -1)

    def __getitem__(self, number: int) -> Passage:
        return Passage(*(self._table[name][number].as_py() for name in Passage._fields))

    def nearest(self, vector: np.ndarray, count: int, temperature: float) -> list[tuple[int, float]]:
        """Return the numbers of the passages that are nearest to a question's vector, each with its logit."""
        logits = self._vectors @ vector / temperature
        best = np.argsort(-logits, kind="stable")[:count]
        return list(zip(best.tolist(), logits[best].tolist(), strict=True))


def write_passages(folder: Path, passages: Sequence[Passage], vectors: np.ndarray) -> None:
    """Write the file that `PassageIndex(folder)` reads."""
    columns = dict(zip(Passage._fields, map(list, zip(*passages, strict=True)), strict=True))
    table = pa.table(columns | {"vector": pa.FixedSizeListArray.from_arrays(vectors.flatten(), vectors.shape[1])})
    with pa.ipc.new_file(str(folder / FOLDER / FILE), table.schema) as writer:
        writer.write_table(table)
