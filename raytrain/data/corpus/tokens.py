"""A corpus as flat runs of tokens, a file for each piece. A run serves every objective and every length."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from pydantic import TypeAdapter

from raytrain.config.data import Split
from raytrain.data.corpus.partitions import Partition, assign_splits
from raytrain.data.executor import Executor, work_through
from raytrain.data.io.reading import ReadReport, ahead, in_chunks
from raytrain.data.records import CorpusEncoding, Record
from raytrain.data.tokenizer import unknown_id_in
from raytrain.errors import StorageError
from raytrain.storage import Location
from raytrain.storage.cache import ABANDONED_AFTER_SECONDS
from raytrain.storage.damage import ends_of
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest, file_digest, parsed
from raytrain.storage.notices import warn
from raytrain.storage.retries import in_parallel

TOKENS_FORMAT = 1

_CHUNK = (8192, 2_000_000)
_FILES = ("tokens", "hashes", "held", "json")
"""The endings of a piece's files. The last says that the others are whole."""
_VERIFIED_UP_TO_BYTES = 1 << 30
_THREADS = 16


@dataclass(frozen=True)
class TokenFile:
    name: str
    """Of its files, within the shelf."""
    dtype: str
    tokens: int


@dataclass(frozen=True)
class Tokenized:
    run: TokenFile
    content: str
    lengths: dict[int, int]
    """How many training documents have each number of tokens."""
    leftovers: ReadReport
    held_bytes: int | None = None
    with_unknowns: int = 0
    """How many training documents have characters that the tokenizer lacks."""


_NOTE = TypeAdapter(Tokenized)


def cache_dir_in(storage: Location) -> Location:
    return storage / ".cache" / "tokens"


def tokenize(
    corpora: Sequence[Sequence[Partition]],
    split: Split,
    spelling: CorpusEncoding,
    shelf: Location,
    spread: Executor,
    note: Callable[[str], object],
) -> list[list[Tokenized]]:
    """A piece that is whole on the shelf is never done again."""
    folder = digest([TOKENS_FORMAT, dataclasses.astuple(spelling), split.model_dump()])
    names = [[f"{folder}/{piece.key}{'-alone' * (len(own) == 1)}" for piece in own] for own in corpora]
    tasks = {
        name: (name, piece, len(own) == 1)
        for own, own_names in zip(corpora, names, strict=True)
        for piece, name in zip(own, own_names, strict=True)
    }

    notes: dict[str, Tokenized] = {}

    def left() -> list[tuple[str, Partition, bool]]:
        sizes = {f"{folder}/{file}": version.size for file, version in (shelf / folder).versions().items()}
        noted = [name for name in tasks if name not in notes and f"{name}.json" in sizes]
        fully = sum(sizes.get(f"{name}.tokens", 0) for name in tasks) <= _VERIFIED_UP_TO_BYTES
        found = in_parallel(lambda name: _note_if_whole(shelf, name, sizes, fully), noted, _THREADS)
        notes.update((name, note) for name, note in zip(noted, found, strict=True) if note)
        return [task for name, task in tasks.items() if name not in notes]

    def heard(count: int) -> None:
        if len(tasks) > len(corpora):
            note(f"Tokenizing: {len(tasks) - count:,} of {len(tasks):,} pieces")

    if left():
        (shelf / folder).discard_unfinished(ABANDONED_AFTER_SECONDS)
        work_through(functools.partial(_Tokenizing, split, spelling, shelf), left, spread, heard)
        if lacking := left():
            raise StorageError(f"Cannot read {shelf / lacking[0][0]}.tokens, which should just have been written.")
    return [[notes[name] for name in own] for own in names]


def _note_if_whole(shelf: Location, name: str, sizes: dict[str, int], fully: bool) -> Tokenized | None:
    """The note of a piece that is damaged is removed."""
    stored = parsed((shelf / f"{name}.json").read())
    note = None if stored is None else _NOTE.validate_python(stored)
    if note and _is_whole(shelf, note, [sizes.get(f"{name}.{ending}", -1) for ending in _FILES[:-1]], fully):
        return note
    warn(f"The tokens in {shelf / name}.* are damaged or partly gone, and are made again.")
    (shelf / f"{name}.json").delete()
    return None


def _is_whole(shelf: Location, note: Tokenized, sizes: list[int], fully: bool) -> bool:
    """On a disk, the tokens are hashed if `fully`, or if either end of them looks like what a power cut leaves."""
    held_bytes = max(sizes[2], 0) if note.held_bytes is None else note.held_bytes
    if sizes != [note.run.tokens * np.dtype(note.run.dtype).itemsize, 8 * sum(note.lengths.values()), held_bytes]:
        return False
    tokens, hashes, held = (shelf / f"{note.run.name}.{ending}" for ending in _FILES[:-1])
    if tokens.path is None:
        return True
    if sizes[1] and not all(map(any, ends_of(hashes, sizes[1]))):
        return False
    if held_bytes and (b"\0" in (ends := b"".join(ends_of(held, held_bytes))) or not ends.endswith(b"\n")):
        return False
    return (not fully and all(map(any, ends_of(tokens, sizes[0])))) or file_digest(tokens.path)[:24] == note.content


def held_out(runs: Sequence[TokenFile], shelf: Location, split: str) -> Iterator[Record]:
    for run in runs:
        file = shelf / f"{run.name}.held"
        for row in map(parsed, (file.read() or b"").splitlines()):
            if row is None:
                raise StorageError(f"{file} is damaged. Delete it, and it will be made again.")
            if row[0] == split:
                yield Record(row[1])


def count_in_train(hashes: np.ndarray, runs: Sequence[TokenFile], shelf: Location) -> int:
    found = np.zeros(len(hashes), dtype=bool)
    for run in runs:
        found |= np.isin(hashes, np.frombuffer((shelf / f"{run.name}.hashes").read() or b"", dtype="<i8"))
    return int(found.sum())


class _Tokenizing:
    def __init__(self, split: Split, spelling: CorpusEncoding, shelf: Location) -> None:
        self._split, self._spelling, self._shelf = split, spelling, shelf
        self._tokenizer = tokenizers.Tokenizer.from_str(spelling.tokenizer)
        self._tokenizer.encode_special_tokens = True
        self._unknown = unknown_id_in(spelling.tokenizer)
        self._dtype = "<u2" if self._tokenizer.get_vocab_size() <= 1 << 16 else "<u4"

    def __call__(self, task: tuple[str, Partition, bool]) -> bool:
        name, piece, alone = task
        if not piece.is_in_reach:
            return False
        leftovers, lengths, content = ReadReport(), Counter[int](), hashlib.sha256()
        with_unknowns = 0
        with scratch_folder() as folder:
            paths = [folder / ending for ending in _FILES[:-1]]
            with paths[0].open("wb") as tokens, paths[1].open("wb") as hashes, paths[2].open("w") as held:

                def training() -> Iterator[Record]:
                    for split, text, own in assign_splits(piece, self._split, alone, leftovers):
                        if split == "train":
                            hashes.write(own.to_bytes(8, "little", signed=True))
                            yield Record(text)
                        else:
                            held.write(json.dumps([split, text]) + "\n")

                for encodings in ahead(self._encode, in_chunks(training(), *_CHUNK)):
                    lengths.update(map(len, encodings))
                    content.update(run := self._joined(encodings))
                    tokens.write(run)
                    with_unknowns += self._with_unknowns(encodings, run)
                count = tokens.tell() // np.dtype(self._dtype).itemsize
            leftovers.refuse_bad_rows(piece.reading)
            held_bytes = paths[2].stat().st_size
            for path in paths:
                (self._shelf / f"{name}.{path.name}").upload(path)
        about = content.hexdigest()[:24], dict(lengths), leftovers, held_bytes, with_unknowns
        found = Tokenized(TokenFile(name, self._dtype, count), *about)
        (self._shelf / f"{name}.json").write_json(dataclasses.asdict(found))
        return True

    def _encode(self, records: Sequence[Record]) -> list[tokenizers.Encoding]:
        return list(self._tokenizer.encode_batch_fast([record.text for record in records], add_special_tokens=False))

    def _with_unknowns(self, encodings: Sequence[tokenizers.Encoding], run: bytes) -> int:
        around = self._spelling.before + self._spelling.after
        if self._unknown is None or self._unknown in around:
            return 0
        places = np.flatnonzero(np.frombuffer(run, self._dtype) == self._unknown)
        return len(np.unique(np.cumsum([len(each) + len(around) for each in encodings]).searchsorted(places, "right")))

    def _joined(self, encodings: Sequence[tokenizers.Encoding]) -> bytes:
        parts = (part for each in encodings for part in (self._spelling.before, each.ids, self._spelling.after))
        return np.fromiter(itertools.chain.from_iterable(parts), dtype=self._dtype).tobytes()
