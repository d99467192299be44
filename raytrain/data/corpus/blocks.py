"""A language model's training examples: blocks of its corpora's tokens, each read by itself from wherever it lies."""

import math
import random
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from raytrain.data.corpus.tokens import TokenFile
from raytrain.data.records import Example
from raytrain.errors import StorageError
from raytrain.storage import Location, locate
from raytrain.storage.location import node_cache

_READS_AT_ONCE = 32


def blocks_in(run: TokenFile, size: int, stride: int) -> int:
    """The last may be short."""
    return max(math.ceil((run.tokens - size + stride) / stride), 0)


class Tokens:
    """The runs of all corpora. Those in S3 are read by range, until a copy has arrived in the background."""

    def __init__(self, shelf: Location, corpora: Sequence[Sequence[TokenFile]]) -> None:
        self.corpora, self.runs = corpora, [run for corpus in corpora for run in corpus]
        self._files = [shelf / f"{run.name}.tokens" for run in self.runs]
        self._pool = None if shelf.path else ThreadPoolExecutor(_READS_AT_ONCE, thread_name_prefix="blocks")

    def copy_in_background(self) -> None:
        if self._pool:
            threading.Thread(target=self._copy, daemon=True, name="corpus").start()

    def read(self, spans: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Each span is a run's number, a start and an end."""
        return list((self._pool.map if self._pool else map)(self._read, spans))

    def _read(self, span: Sequence[int]) -> np.ndarray:
        number, start, end = span
        dtype = np.dtype(self.runs[number].dtype)
        content = self._files[number].read_part(start * dtype.itemsize, end * dtype.itemsize)
        if len(content) != (end - start) * dtype.itemsize:
            raise StorageError(f"{self._files[number]} is cut short. Delete it, and it will be made again.")
        return np.frombuffer(content, dtype).astype(np.int32)

    def _copy(self) -> None:
        """While half of the disk stays free. In an order of its own, so that a node's workers share the work."""
        with suppress(StorageError, OSError):  # the ranges still work
            node_cache().mkdir(parents=True, exist_ok=True)
            for number in random.sample(range(len(self.runs)), len(self.runs)):
                disk = shutil.disk_usage(node_cache())
                if disk.free < disk.total / 2:
                    return
                self._files[number] = locate(self._files[number].fetch())


class Blocks:
    """Numbered through all corpora. `sizes` is how many each has."""

    def __init__(self, tokens: Tokens, size: int, stride: int) -> None:
        self._tokens, self._size, self._stride = tokens, size, stride
        self.sizes = [sum(blocks_in(run, size, stride) for run in corpus) for corpus in tokens.corpora]
        self._firsts = np.cumsum([0, *(blocks_in(run, size, stride) for run in tokens.runs)])
        self._ends = np.array([run.tokens for run in tokens.runs])

    def __len__(self) -> int:
        return sum(self.sizes)

    def lengths(self, indices: Sequence[int]) -> list[int]:
        """Without reading them."""
        spans = self._spans(indices)
        return list((spans[:, 2] - spans[:, 1]).tolist())

    def take(self, indices: Sequence[int]) -> list[Example]:
        return [{"input_ids": ids} for ids in self._tokens.read(self._spans(indices).tolist())]

    def _spans(self, indices: Sequence[int]) -> np.ndarray:
        runs = self._firsts.searchsorted(indices, side="right") - 1
        starts = (np.array(indices) - self._firsts[runs]) * self._stride
        return np.column_stack([runs, starts, np.minimum(starts + self._size, self._ends[runs])])
