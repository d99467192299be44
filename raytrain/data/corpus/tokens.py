"""Tokenizing a corpus into flat files of token ids, which serve every objective and every `data.max_length`.

Each partition has four files in the cache:

    NAME.tokens   the ids of its training documents, end to end
    NAME.hashes   a 64-bit hash of each of those documents, to find held-out texts that are also in train
    NAME.held     its dev and test documents, as JSON lines of [split, text]
    NAME.json     its `TokenizedPartition`, which is written last and so says that the others are complete
"""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import tokenizers
from pydantic import Field, TypeAdapter

from raytrain.config.data import Split
from raytrain.data.corpus.partitions import Partition, assign_splits
from raytrain.data.executor import Executor, process_remaining
from raytrain.data.io.reading import ReadReport, encode_in_background, in_chunks
from raytrain.data.records import CorpusEncoding, Record
from raytrain.data.tokenizer import unknown_id_in
from raytrain.errors import StorageError
from raytrain.storage import Location
from raytrain.storage.cache import ABANDONED_AFTER_SECONDS
from raytrain.storage.damage import ends_of
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest, file_digest, parse_json
from raytrain.storage.notices import warn
from raytrain.storage.retries import in_parallel

TOKENS_FORMAT = 1

_CHUNK_RECORDS = 8192
_CHUNK_CHARACTERS = 2_000_000
_DATA_SUFFIXES = ("tokens", "hashes", "held")
_VERIFIED_UP_TO_BYTES = 1 << 30
_THREADS = 16


@dataclass(frozen=True)
class TokenFile:
    """The token ids of one partition's training documents."""

    name: str
    """The path of the partition's files within the cache folder, without a suffix."""
    dtype: str
    tokens: int


@dataclass(frozen=True)
class TokenizedPartition:
    """What tokenizing a partition produced. The aliases are the keys under which it is stored."""

    file: Annotated[TokenFile, Field(alias="run")]
    content: str
    """A hash of the tokens."""
    lengths: dict[int, int]
    """How many training documents have each number of tokens."""
    report: Annotated[ReadReport, Field(alias="leftovers")]
    held_bytes: int | None = None
    """The size of the `.held` file, which older caches do not record."""
    with_unknowns: int = 0
    """How many training documents have characters that the tokenizer lacks."""


_METADATA = TypeAdapter(TokenizedPartition)


class _WorkItem(NamedTuple):
    name: str
    partition: Partition
    alone: bool
    """Whether the partition is the whole of its corpus."""


def cache_dir_in(storage: Location) -> Location:
    return storage / ".cache" / "tokens"


def tokenize(
    corpora: Sequence[Sequence[Partition]],
    split: Split,
    encoding: CorpusEncoding,
    cache_dir: Location,
    executor: Executor,
    note: Callable[[str], object],
) -> list[list[TokenizedPartition]]:
    """Tokenize each partition that the cache does not have intact, and return the results for each corpus."""
    folder = digest([TOKENS_FORMAT, dataclasses.astuple(encoding), split.model_dump()])
    items_by_corpus = [_work_items(folder, partitions) for partitions in corpora]
    items = {item.name: item for corpus in items_by_corpus for item in corpus}
    done: dict[str, TokenizedPartition] = {}

    def remaining() -> list[_WorkItem]:
        sizes = {f"{folder}/{file}": version.size for file, version in (cache_dir / folder).versions().items()}
        unchecked = [name for name in items if name not in done and f"{name}.json" in sizes]
        verify = sum(sizes.get(f"{name}.tokens", 0) for name in items) <= _VERIFIED_UP_TO_BYTES
        results = in_parallel(lambda name: _load_if_intact(cache_dir, name, sizes, verify), unchecked, _THREADS)
        done.update((name, result) for name, result in zip(unchecked, results, strict=True) if result)
        return [item for name, item in items.items() if name not in done]

    def progress(count: int) -> None:
        if len(items) > len(corpora):
            note(f"Tokenizing: {len(items) - count:,} of {len(items):,} partitions")

    if remaining():
        (cache_dir / folder).discard_unfinished(ABANDONED_AFTER_SECONDS)
        make_worker = functools.partial(_PartitionTokenizer, split, encoding, cache_dir)
        process_remaining(make_worker, remaining, executor, progress)
        if missing := remaining():
            raise StorageError(
                f"Cannot read {cache_dir / missing[0].name}.tokens, which should just have been written."
            )
    return [[done[item.name] for item in corpus] for corpus in items_by_corpus]


def _work_items(folder: str, partitions: Sequence[Partition]) -> list[_WorkItem]:
    alone = len(partitions) == 1
    suffix = "-alone" if alone else ""  # its splits are then assigned in another way
    return [_WorkItem(f"{folder}/{partition.key}{suffix}", partition, alone) for partition in partitions]


def _load_if_intact(cache_dir: Location, name: str, sizes: dict[str, int], verify: bool) -> TokenizedPartition | None:
    """Return a partition's metadata. If its files are damaged, delete the metadata so that it is tokenized again."""
    stored = parse_json((cache_dir / f"{name}.json").read())
    result = None if stored is None else _METADATA.validate_python(stored)
    if result and _is_intact(cache_dir, result, sizes, verify):
        return result
    warn(f"The tokens in {cache_dir / name}.* are damaged or partly gone, and are made again.")
    (cache_dir / f"{name}.json").delete()
    return None


def _is_intact(cache_dir: Location, result: TokenizedPartition, sizes: dict[str, int], verify: bool) -> bool:
    """Check the files' sizes and, on a disk, their ends.

    The tokens are also hashed if `verify` is set, or if either of their ends is all NULs, as after a power cut.
    """
    names = [f"{result.file.name}.{suffix}" for suffix in _DATA_SUFFIXES]
    if not all(name in sizes for name in names):
        return False
    tokens, hashes, held = (cache_dir / name for name in names)
    tokens_bytes, hashes_bytes, held_bytes = (sizes[name] for name in names)
    if tokens_bytes != result.file.tokens * np.dtype(result.file.dtype).itemsize:
        return False
    if hashes_bytes != 8 * sum(result.lengths.values()):
        return False
    if result.held_bytes not in (None, held_bytes):
        return False
    if tokens.path is None:
        return True
    if hashes_bytes and _has_a_zeroed_end(hashes, hashes_bytes):
        return False
    if held_bytes:
        ends = b"".join(ends_of(held, held_bytes))
        if b"\0" in ends or not ends.endswith(b"\n"):
            return False
    if verify or _has_a_zeroed_end(tokens, tokens_bytes):
        return file_digest(tokens.path)[:24] == result.content
    return True


def _has_a_zeroed_end(file: Location, size: int) -> bool:
    head, tail = ends_of(file, size)
    return not any(head) or not any(tail)


def held_out_records(files: Sequence[TokenFile], cache_dir: Location, split: str) -> Iterator[Record]:
    """Yield the documents that these partitions set aside for dev or for test."""
    for file in files:
        held = cache_dir / f"{file.name}.held"
        for row in map(parse_json, (held.read() or b"").splitlines()):
            if row is None:
                raise StorageError(f"{held} is damaged. Delete it, and it will be made again.")
            assigned, text = row
            if assigned == split:
                yield Record(text)


def count_in_train(hashes: np.ndarray, files: Sequence[TokenFile], cache_dir: Location) -> int:
    """Count the documents, given by their hashes, that are also among these partitions' training documents."""
    found = np.zeros(len(hashes), dtype=bool)
    for file in files:
        found |= np.isin(hashes, np.frombuffer((cache_dir / f"{file.name}.hashes").read() or b"", dtype="<i8"))
    return int(found.sum())


class _PartitionTokenizer:
    """The worker that tokenizes partitions in one process."""

    def __init__(self, split: Split, encoding: CorpusEncoding, cache_dir: Location) -> None:
        self._split = split
        self._before = encoding.before
        self._after = encoding.after
        self._cache_dir = cache_dir
        self._tokenizer = tokenizers.Tokenizer.from_str(encoding.tokenizer)
        self._tokenizer.encode_special_tokens = True
        self._unknown_id = unknown_id_in(encoding.tokenizer)
        self._dtype = "<u2" if self._tokenizer.get_vocab_size() <= 1 << 16 else "<u4"

    def __call__(self, item: _WorkItem) -> bool:
        """Write a partition's four files, or return False if this node cannot read it."""
        if not item.partition.is_reachable:
            return False
        report = ReadReport()
        lengths: Counter[int] = Counter()
        content = hashlib.sha256()
        with_unknowns = 0
        with scratch_folder() as folder:
            with (
                (folder / "tokens").open("wb") as tokens,
                (folder / "hashes").open("wb") as hashes,
                (folder / "held").open("w") as held,
            ):

                def training_records() -> Iterator[Record]:
                    for split, text, document_hash in assign_splits(item.partition, self._split, item.alone, report):
                        if split == "train":
                            hashes.write(document_hash.to_bytes(8, "little", signed=True))
                            yield Record(text)
                        else:
                            held.write(json.dumps([split, text]) + "\n")

                chunks = in_chunks(training_records(), _CHUNK_RECORDS, _CHUNK_CHARACTERS)
                for documents in encode_in_background(self._encode, chunks):
                    ids = self._concatenate(documents)
                    tokens.write(ids)
                    content.update(ids)
                    lengths.update(map(len, documents))
                    with_unknowns += self._count_with_unknowns(documents, ids)
                count = tokens.tell() // np.dtype(self._dtype).itemsize
            report.refuse_bad_rows(item.partition.reading)
            held_bytes = (folder / "held").stat().st_size
            for suffix in _DATA_SUFFIXES:
                (self._cache_dir / f"{item.name}.{suffix}").upload(folder / suffix)
        file = TokenFile(item.name, self._dtype, count)
        result = TokenizedPartition(file, content.hexdigest()[:24], dict(lengths), report, held_bytes, with_unknowns)
        (self._cache_dir / f"{item.name}.json").write_json(_METADATA.dump_python(result, by_alias=True))
        return True

    def _encode(self, records: Sequence[Record]) -> list[tokenizers.Encoding]:
        return list(self._tokenizer.encode_batch_fast([record.text for record in records], add_special_tokens=False))

    def _concatenate(self, documents: Sequence[tokenizers.Encoding]) -> bytes:
        sequences = (ids for document in documents for ids in (self._before, document.ids, self._after))
        return np.fromiter(itertools.chain.from_iterable(sequences), dtype=self._dtype).tobytes()

    def _count_with_unknowns(self, documents: Sequence[tokenizers.Encoding], ids: bytes) -> int:
        special = self._before + self._after
        if self._unknown_id is None or self._unknown_id in special:
            return 0
        positions = np.flatnonzero(np.frombuffer(ids, self._dtype) == self._unknown_id)
        ends = np.cumsum([len(document) + len(special) for document in documents])
        return len(np.unique(ends.searchsorted(positions, "right")))
