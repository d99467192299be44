"""A corpus in pieces that can be read apart from each other, on any node."""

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
from raytrain.data.labelled.splits import text_hash
from raytrain.data.records import Column
from raytrain.errors import InputError, StorageError
from raytrain.storage import locate
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest, file_digest, node_cache

PARTITION_BYTES = 32 << 20
"""Changing it changes where blocks start, and so every pretraining run."""

_BLOCK_BYTES = 8 << 20
_GLANCE_BYTES = 1 << 16
_LONGEST_RECORD_BYTES = 64 << 20
_WORTH_REMEMBERING_BYTES = 1 << 20


@dataclass(frozen=True)
class FileRange:
    """A file, or the records that start within a range of its bytes."""

    source: Source
    content: str
    size: int
    start: int
    end: int

    @contextmanager
    def on_disk(self, reading: ReadOptions) -> Iterator[Source]:
        location, whole = self.source.location, (self.start, self.end) == (0, self.size)
        if whole and location.path:
            yield self.source
            return
        start, end = (self._next_record(offset, reading) for offset in (self.start, self.end))
        with scratch_folder() as folder:
            with (folder / location.name).open("wb") as copy:
                for offset in range(start, end, _BLOCK_BYTES):
                    copy.write(location.read_part(offset, min(offset + _BLOCK_BYTES, end)))
            name = f"{self.source.name} from byte {start}" if start else self.source.name
            yield dataclasses.replace(self.source, name=name, location=locate(copy.name), whole=self.source)

    def _next_record(self, offset: int, reading: ReadOptions) -> int:
        if offset in (0, self.size):
            return offset
        mark, length = _record_end(self.source, reading), _GLANCE_BYTES
        while mark and length <= _LONGEST_RECORD_BYTES:
            if found := mark.search(self.source.location.read_part(offset, min(offset + length, self.size))):
                return offset + found.end()
            if offset + length >= self.size:
                return self.size
            length *= 4
        raise InputError(f"{self.source.name} has a record of over 64 MB after byte {offset}. See data.unit.")


@dataclass(frozen=True)
class Partition:
    parts: tuple[FileRange, ...]
    reading: ReadOptions

    @property
    def key(self) -> str:
        """The last two parts of a file's name count: they can decide its format."""
        named = [
            [PurePosixPath(part.source.name).parts[-2:], part.source.listed, part.content, part.start, part.end]
            for part in self.parts
        ]
        deciding = set(ReadOptions.model_fields) - {"bad_rows", "rules"}
        return digest([named, {key: value for key, value in stable_dump(self.reading).items() if key in deciding}])

    @property
    def size(self) -> int:
        return sum(part.end - part.start for part in self.parts)

    @property
    def is_in_reach(self) -> bool:
        """A node may not see the driver's disk."""
        return all(part.source.location.path is None or part.source.location.is_file() for part in self.parts)

    def documents(
        self, leftovers: ReadReport, group: str | None = None, may_be_empty: bool = False
    ) -> Iterator[tuple[str, str | None]]:
        """Each text, with its cell in the column `group`."""
        also = [Column("data.split.group", (group,))] if group else []
        for part in self.parts:
            with part.on_disk(self.reading) as source:
                for record, cells in read_records(
                    [source], PlainText(), self.reading, leftovers, not may_be_empty, also
                ):
                    yield record.text, str(cells[0]) if cells and cells[0] else None


def partition_sources(sources: Sequence[Source], reading: ReadOptions) -> list[Partition]:
    """Large files are cut if their format lets a reader find its place, and small ones are put together."""
    runs: list[list[FileRange]] = []
    held = PARTITION_BYTES
    for source in sources:
        size, content = _measured(source)
        step = PARTITION_BYTES if _record_end(source, reading) else size + 1
        for start in range(0, max(size, 1), step):
            part = FileRange(source, content, size, start, min(start + step, size))
            if held + part.end - start > PARTITION_BYTES or not runs:
                runs, held = [*runs, []], 0
            runs[-1].append(part)
            held += part.end - start
    return [Partition(tuple(run), reading) for run in runs]


def contents_of(pieces: Sequence[Partition]) -> dict[str, str]:
    return {part.source.name: part.content for piece in pieces for part in piece.parts}


def assign_splits(piece: Partition, split: Split, alone: bool, leftovers: ReadReport) -> Iterator[tuple[str, str, int]]:
    """Each document with its split and its hash. That hash, or its group's, decides, so pieces need not confer.

    In a corpus that is `alone` in one piece, chance would skew the shares, so they are counted out instead.
    """

    def hashed(leftovers: ReadReport) -> Iterator[tuple[str, int, int]]:
        for text, group in piece.documents(leftovers, split.group):
            own = text_hash(split.seed, text)
            yield text, own, own if group is None else text_hash(split.seed, group)

    shares = (split.dev, split.dev + split.test)
    cuts = [round(share * 2**64) - 2**63 for share in shares]
    if alone and any(shares):
        units = [*sorted({unit for _, _, unit in hashed(ReadReport())}), 2**63]
        counts = [max(round(share * (len(units) - 1)), bool(share)) for share in (split.dev, split.test)]
        cuts = [units[min(count, max(len(units) - 2, 0))] for count in (counts[0], sum(counts))]
    for text, own, unit in hashed(leftovers):
        yield "dev" if unit < cuts[0] else "test" if unit < cuts[1] else "train", text, own


def _record_end(source: Source, reading: ReadOptions) -> re.Pattern[bytes] | None:
    """Return the bytes that end a record, or None if the file can only be read from its start."""
    if source.is_ours:
        return LINE_END
    name = reading.format or FORMAT_OF_SUFFIX.get(source.suffix)
    is_compressed = source.location.name.lower().endswith(".gz")
    has_wide_characters = reading.encoding.startswith(("utf-16", "utf-32"))
    if name is None or is_compressed or has_wide_characters or reading.separator or reading.columns:
        return None
    record_end = format_named(name).record_end
    return record_end(source, reading) if record_end else None


def _measured(source: Source) -> tuple[int, str]:
    """Its size, and its SHA-256 or, in S3, its ETag. A large file's hash is remembered until the file changes."""
    if (version := source.version or source.location.version()) is None:
        raise InputError(f"Cannot read {source.name}: it is gone.")
    if (path := source.location.path) is None:
        return version.size, version.tag.strip('"')
    note = locate(node_cache()) / "hashes" / digest([str(path), version])
    if version.size >= _WORTH_REMEMBERING_BYTES and re.fullmatch(rb"[0-9a-f]{64}", known := note.read() or b""):
        return version.size, known.decode()
    try:
        content = file_digest(path)
    except OSError as error:
        raise InputError(f"Cannot read {source.name}: {error.strerror}.") from None
    if version.size >= _WORTH_REMEMBERING_BYTES:
        with suppress(StorageError):  # it only saves time
            note.write(content.encode())
    return version.size, content
