"""Dividing a corpus into partitions, each of which any node can read without the others."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from raytrain.config.data import ReadOptions, Split
from raytrain.config.first_keys import stable_dump
from raytrain.data.io.formats.registry import FORMAT_OF_SUFFIX, LINE_END, format_named
from raytrain.data.io.reading import PlainText, ReadReport, read_records
from raytrain.data.io.sources import Source
from raytrain.data.records import Column
from raytrain.data.splits import text_hash
from raytrain.errors import InputError, StorageError
from raytrain.storage import locate
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest, file_digest, node_cache

PARTITION_BYTES = 32 << 20
"""Changing this changes where blocks start, and so the result of every pretraining run."""

_BLOCK_BYTES = 8 << 20
_PEEK_BYTES = 1 << 16
_LONGEST_RECORD_BYTES = 64 << 20
_CACHE_HASH_FROM_BYTES = 1 << 20


@dataclass(frozen=True)
class FileRange:
    """A file, or the records that start within a range of its bytes."""

    source: Source
    content: str
    """The hash of the whole file."""
    size: int
    """The size of the whole file."""
    start: int
    end: int

    @contextmanager
    def on_disk(self, reading: ReadOptions) -> Iterator[Source]:
        """Yield a local file that holds exactly this range's records. It is a temporary copy where that is needed."""
        location = self.source.location
        if self.start == 0 and self.end == self.size and location.path:
            yield self.source
            return
        start = self._next_record(self.start, reading)
        end = self._next_record(self.end, reading)
        with scratch_folder() as folder:
            with (folder / location.name).open("wb") as copy:
                for offset in range(start, end, _BLOCK_BYTES):
                    copy.write(location.read_part(offset, min(offset + _BLOCK_BYTES, end)))
            name = f"{self.source.name} from byte {start}" if start else self.source.name
            yield dataclasses.replace(self.source, name=name, location=locate(copy.name), original=self.source)

    def _next_record(self, offset: int, reading: ReadOptions) -> int:
        """Return the offset of the first record that starts after `offset`. The file's two ends stay as they are."""
        if offset in (0, self.size):
            return offset
        record_end = _record_end(self.source, reading)
        length = _PEEK_BYTES
        while record_end and length <= _LONGEST_RECORD_BYTES:
            if found := record_end.search(self.source.location.read_part(offset, min(offset + length, self.size))):
                return offset + found.end()
            if offset + length >= self.size:
                return self.size
            length *= 4
        raise InputError(f"{self.source.name} has a record of over 64 MB after byte {offset}. See data.unit.")


@dataclass(frozen=True)
class Partition:
    """The unit of work on a corpus: a range of one large file, several small files, or a file that cannot be split."""

    ranges: tuple[FileRange, ...]
    reading: ReadOptions

    @property
    def key(self) -> str:
        """A hash of all that decides the partition's documents. The end of a file's path can decide its format."""
        ranges = [
            [PurePosixPath(each.source.name).parts[-2:], each.source.listed, each.content, each.start, each.end]
            for each in self.ranges
        ]
        deciding = set(ReadOptions.model_fields) - {"bad_rows", "rules"}
        return digest([ranges, {key: value for key, value in stable_dump(self.reading).items() if key in deciding}])

    @property
    def size(self) -> int:
        return sum(file_range.end - file_range.start for file_range in self.ranges)

    @property
    def is_reachable(self) -> bool:
        """Whether this node can read the files, which it cannot if they are on a disk that only the driver sees."""
        locations = [file_range.source.location for file_range in self.ranges]
        return all(location.path is None or location.is_file() for location in locations)

    def documents(
        self, report: ReadReport, group: str | None = None, may_be_empty: bool = False
    ) -> Iterator[tuple[str, str | None]]:
        """Yield each text, with its cell in the column `group`."""
        also = [Column("data.split.group", (group,))] if group else []
        for text, cells in self.rows(report, also, may_be_empty):
            yield text, str(cells[0]) if cells and cells[0] else None

    def rows(
        self, report: ReadReport, also: Sequence[Column], may_be_empty: bool
    ) -> Iterator[tuple[str, list[object]]]:
        """Yield each text, with its cells in these columns."""
        for file_range in self.ranges:
            with file_range.on_disk(self.reading) as source:
                for record, cells in read_records([source], PlainText(), self.reading, report, not may_be_empty, also):
                    yield record.text, cells


def partition_sources(sources: Sequence[Source], reading: ReadOptions) -> list[Partition]:
    """Split large files whose format allows it, and group small ones, into partitions of about `PARTITION_BYTES`."""
    groups: list[list[FileRange]] = []
    group_bytes = 0
    for source in sources:
        size, content = _size_and_hash(source)
        step = PARTITION_BYTES if _record_end(source, reading) else size + 1
        for start in range(0, max(size, 1), step):
            end = min(start + step, size)
            if not groups or group_bytes + end - start > PARTITION_BYTES:
                groups.append([])
                group_bytes = 0
            groups[-1].append(FileRange(source, content, size, start, end))
            group_bytes += end - start
    return [Partition(tuple(group), reading) for group in groups]


def file_hashes_of(partitions: Sequence[Partition]) -> dict[str, str]:
    """Return the hash of each file in these partitions, by its name."""
    return {file_range.source.name: file_range.content for partition in partitions for file_range in partition.ranges}


def assign_splits(
    partition: Partition, split: Split, alone: bool, report: ReadReport
) -> Iterator[tuple[str, str, int]]:
    """Yield the split, the text and the hash of each document.

    The document's hash, or its group's, decides the split, so no partition needs to know of another. If the partition
    is `alone` in its corpus, chance would skew the shares of so few documents, and they are counted out instead.
    """

    def hashed(report: ReadReport) -> Iterator[tuple[str, int, int]]:
        for text, group in partition.documents(report, split.group):
            document_hash = text_hash(split.seed, text)
            group_hash = document_hash if group is None else text_hash(split.seed, group)
            yield text, document_hash, group_hash

    if alone and (split.dev or split.test):
        dev_below, test_below = _counted_thresholds({group_hash for _, _, group_hash in hashed(ReadReport())}, split)
    else:
        dev_below = round(split.dev * 2**64) - 2**63
        test_below = round((split.dev + split.test) * 2**64) - 2**63
    for text, document_hash, group_hash in hashed(report):
        if group_hash < dev_below:
            yield "dev", text, document_hash
        elif group_hash < test_below:
            yield "test", text, document_hash
        else:
            yield "train", text, document_hash


def _counted_thresholds(hashes: set[int], split: Split) -> tuple[int, int]:
    """Return the hashes below which dev and test get their shares: at least one group each, and one left to train."""
    if not hashes:
        return 0, 0
    ordered = sorted(hashes)
    dev_count = max(round(split.dev * len(ordered)), 1) if split.dev else 0
    test_count = max(round(split.test * len(ordered)), 1) if split.test else 0
    last = len(ordered) - 1
    return ordered[min(dev_count, last)], ordered[min(dev_count + test_count, last)]


def _record_end(source: Source, reading: ReadOptions) -> re.Pattern[bytes] | None:
    """Return the bytes that end a record, or None if the file can only be read from its start."""
    if source.is_stage_output:
        return LINE_END
    name = reading.format or FORMAT_OF_SUFFIX.get(source.suffix)
    is_compressed = source.location.name.lower().endswith(".gz")
    has_wide_characters = reading.encoding.startswith(("utf-16", "utf-32"))
    if name is None or is_compressed or has_wide_characters or reading.separator or reading.columns:
        return None
    record_end = format_named(name).record_end
    return record_end(source, reading) if record_end else None


def _size_and_hash(source: Source) -> tuple[int, str]:
    """Return a file's size, and its SHA-256 or, in an object store, its ETag.

    A large file's hash is cached until the file changes.
    """
    version = source.version or source.location.version()
    if version is None:
        raise InputError(f"Cannot read {source.name}: it is gone.")
    path = source.location.path
    if path is None:
        return version.size, version.tag.strip('"')
    is_large = version.size >= _CACHE_HASH_FROM_BYTES
    cache_file = locate(node_cache()) / "hashes" / digest([str(path), version])
    if is_large:
        cached_hash = cache_file.read() or b""
        if re.fullmatch(rb"[0-9a-f]{64}", cached_hash):
            return version.size, cached_hash.decode()
    try:
        content = file_digest(path)
    except OSError as error:
        raise InputError(f"Cannot read {source.name}: {error.strerror}.") from None
    if is_large:
        with suppress(StorageError):  # it only saves time
            cache_file.write(content.encode())
    return version.size, content
