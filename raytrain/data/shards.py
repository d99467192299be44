"""Examples in memory-mapped Arrow files.

A shard is a file that holds a sequence of chunks. Training reads single examples from anywhere. Evaluation reads whole
chunks, in which the first example of each record also carries that record.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.data.records import Encoded, Example, Record

SHARD_BYTES = 128 << 20
_OPEN_SHARDS = 512
_RECORD_COLUMN = "_record"


@dataclass(frozen=True)
class Shard:
    """The name of one Arrow file, and how many examples and chunks it holds."""

    file: str
    examples: int
    chunks: int


class ShardWriter:
    """Writes one split's chunks, starting a new shard whenever one is full. `content` hashes all that is written."""

    def __init__(self, folder: Path, split: str, most_bytes: float | None = None) -> None:
        self.shards: list[Shard] = []
        self.content = hashlib.sha256()
        self._folder = folder
        self._split = split
        self._max_bytes = most_bytes or SHARD_BYTES
        self._writer: Any = None
        self._bytes = self._examples = self._chunks = 0

    def add(self, examples: Sequence[Example], records: Sequence[str | None] | None = None) -> None:
        """Write the examples as one chunk. `records` has a record's JSON, or None, for each example."""
        if not examples:
            return
        columns = {}
        for name in examples[0]:
            values = np.concatenate([example[name] for example in examples])
            offsets = np.cumsum([0] + [len(example[name]) for example in examples], dtype=np.int32)
            columns[name] = pa.ListArray.from_arrays(offsets, values)
            self.content.update(values.tobytes() + offsets.tobytes())
        if records is not None:
            columns[_RECORD_COLUMN] = pa.array(records, pa.string())
            self.content.update("".join(filter(None, records)).encode())
        chunk = pa.record_batch(columns)
        if self._writer is None:
            self._writer = pa.ipc.new_file(str(self._folder / self._file()), chunk.schema)
        self._writer.write_batch(chunk)
        self._bytes += chunk.nbytes
        self._examples += len(examples)
        self._chunks += 1
        if self._bytes >= self._max_bytes:
            self.close()

    def add_with_records(self, encoded: Sequence[Encoded]) -> None:
        """Write one chunk, in which each record is stored beside its first example."""
        examples = []
        records = []
        for item in encoded:
            for index, example in enumerate(item.examples):
                examples.append(example)
                records.append(item.record.to_json() if index == 0 else None)
        self.add(examples, records)

    def close(self) -> None:
        """Finish the current shard. A later `add` starts another."""
        if self._writer:
            self._writer.close()
            self.shards.append(Shard(self._file(), self._examples, self._chunks))
        self._writer = None
        self._bytes = self._examples = self._chunks = 0

    def _file(self) -> str:
        return f"{self._split}-{len(self.shards):05d}.arrow"


class Shards:
    """The examples of one split, by index or by chunk. Nothing is read until it is asked for."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self._files = [folder / shard.file for shard in shards]
        self._first_example = [0, *itertools.accumulate(shard.examples for shard in shards)]
        self._first_chunk = [0, *itertools.accumulate(shard.chunks for shard in shards)]
        self._table = functools.lru_cache(_OPEN_SHARDS)(self._open)

    def __len__(self) -> int:
        return self._first_example[-1]

    @property
    def chunks(self) -> int:
        return self._first_chunk[-1]

    def __getitem__(self, index: int) -> Example:
        shard = bisect.bisect_right(self._first_example, index) - 1
        return _example(self._table(shard), index - self._first_example[shard])

    def take(self, indices: Sequence[int]) -> list[Example]:
        return [self[index] for index in indices]

    def chunk(self, index: int) -> list[Encoded]:
        """Return the records of a chunk with their examples. The split must have been written with its records."""
        shard = bisect.bisect_right(self._first_chunk, index) - 1
        chunk = self._table(shard).to_batches()[index - self._first_chunk[shard]]
        encoded: list[Encoded] = []
        for row, record in enumerate(chunk.column(_RECORD_COLUMN).to_pylist()):
            if record is not None:
                encoded.append(Encoded(Record.from_json(record), []))
            encoded[-1].examples.append(_example(chunk, row))
        return encoded

    def records(self) -> Iterator[Record]:
        return (item.record for index in range(self.chunks) for item in self.chunk(index))

    def _open(self, shard: int) -> Any:
        with pa.memory_map(str(self._files[shard])) as file:  # the mapping outlives the descriptor
            return pa.ipc.open_file(file).read_all()


def _example(table: Any, row: int) -> Example:
    return {name: table.column(name)[row].values.to_numpy() for name in table.column_names if name != _RECORD_COLUMN}
