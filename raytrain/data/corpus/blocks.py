"""A language model's training examples, which are blocks of consecutive tokens read straight from the token files."""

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


def blocks_in(file: TokenFile, size: int, stride: int) -> int:
    """Count a file's blocks of `size` tokens, if one starts every `stride` tokens. The last may be short."""
    return max(math.ceil((file.tokens - size + stride) / stride), 0)


class TokenReader:
    """Reads spans of the corpora's token files. A remote file is read by range until a local copy has arrived."""

    def __init__(self, cache_dir: Location, corpora: Sequence[Sequence[TokenFile]]) -> None:
        self.corpora = corpora
        self.files = [file for corpus in corpora for file in corpus]
        self._locations = [cache_dir / f"{file.name}.tokens" for file in self.files]
        self._pool = None if cache_dir.path else ThreadPoolExecutor(_READS_AT_ONCE, thread_name_prefix="blocks")

    def copy_in_background(self) -> None:
        if self._pool:
            threading.Thread(target=self._copy, daemon=True, name="corpus").start()

    def read(self, spans: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return the tokens of each span, which is a file's index, a start and an end."""
        if self._pool:
            return list(self._pool.map(self._read, spans))
        return [self._read(span) for span in spans]

    def _read(self, span: Sequence[int]) -> np.ndarray:
        number, start, end = span
        dtype = np.dtype(self.files[number].dtype)
        content = self._locations[number].read_part(start * dtype.itemsize, end * dtype.itemsize)
        if len(content) != (end - start) * dtype.itemsize:
            raise StorageError(f"{self._locations[number]} is cut short. Delete it, and it will be made again.")
        return np.frombuffer(content, dtype).astype(np.int32)

    def _copy(self) -> None:
        """Download files while half of the disk stays free. The order is random, so a node's workers share the work."""
        with suppress(StorageError, OSError):  # the ranges still work
            node_cache().mkdir(parents=True, exist_ok=True)
            for number in random.sample(range(len(self.files)), len(self.files)):
                disk = shutil.disk_usage(node_cache())
                if disk.free < disk.total / 2:
                    return
                self._locations[number] = locate(self._locations[number].fetch())


class Blocks:
    """The blocks of all corpora, numbered one corpus after another. `sizes` says how many each corpus has."""

    def __init__(self, tokens: TokenReader, size: int, stride: int) -> None:
        self._tokens = tokens
        self._size = size
        self._stride = stride
        self.sizes = [sum(blocks_in(file, size, stride) for file in corpus) for corpus in tokens.corpora]
        self._first_blocks = np.cumsum([0, *(blocks_in(file, size, stride) for file in tokens.files)])
        self._file_lengths = np.array([file.tokens for file in tokens.files])

    def __len__(self) -> int:
        return sum(self.sizes)

    def lengths(self, indices: Sequence[int]) -> list[int]:
        """Return the blocks' lengths without reading them."""
        _, starts, ends = self._spans(indices).T
        return list((ends - starts).tolist())

    def take(self, indices: Sequence[int]) -> list[Example]:
        return [{"input_ids": ids} for ids in self._tokens.read(self._spans(indices).tolist())]

    def _spans(self, indices: Sequence[int]) -> np.ndarray:
        files = self._first_blocks.searchsorted(indices, side="right") - 1
        starts = (np.array(indices) - self._first_blocks[files]) * self._stride
        return np.column_stack([files, starts, np.minimum(starts + self._size, self._file_lengths[files])])
