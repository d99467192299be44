"""A corpus as flat runs of tokens, a file for each piece. A run serves every objective and every length."""

import dataclasses
import functools
import hashlib
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
from pydantic import TypeAdapter

from raytrain.config.data import Split
from raytrain.data.pieces import Piece, dealt
from raytrain.data.reading import Leftovers, ahead, in_chunks
from raytrain.data.records import Record, Spelling
from raytrain.data.spreading import Spread, work_through
from raytrain.storage import Location
from raytrain.storage.location import digest

TOKENS_FORMAT = 1

_CHUNK = (8192, 2_000_000)
_FILES = ("tokens", "hashes", "held", "json")
"""The endings of a piece's files. The last says that the others are whole."""


@dataclass(frozen=True)
class Run:
    name: str
    """Of its files, within the shelf."""
    dtype: str
    tokens: int


@dataclass(frozen=True)
class Tokenized:
    run: Run
    content: str
    lengths: dict[int, int]
    """How many training documents have each number of tokens."""
    leftovers: Leftovers


def shelf_in(storage: Location) -> Location:
    return storage / ".cache" / "tokens"


def tokenize(
    corpora: Sequence[Sequence[Piece]],
    split: Split,
    spelling: Spelling,
    shelf: Location,
    spread: Spread,
    note: Callable[[str], object],
) -> list[list[Tokenized]]:
    """A piece that is on the shelf is never done again."""
    folder = digest([TOKENS_FORMAT, dataclasses.astuple(spelling), split.model_dump()])
    names = [[f"{folder}/{piece.key}{'-alone' * (len(own) == 1)}" for piece in own] for own in corpora]
    tasks = {
        name: (name, piece, len(own) == 1)
        for own, own_names in zip(corpora, names, strict=True)
        for piece, name in zip(own, own_names, strict=True)
    }

    def left() -> list[tuple[str, Piece, bool]]:
        stored = {f"{folder}/{file}" for file in (shelf / folder).files()}
        return [task for name, task in tasks.items() if not stored.issuperset(f"{name}.{end}" for end in _FILES)]

    def heard(count: int) -> None:
        if len(tasks) > len(corpora):
            note(f"Tokenizing: {len(tasks) - count:,} of {len(tasks):,} pieces")

    work_through(functools.partial(_Tokenizing, split, spelling, shelf), left, spread, heard)
    with ThreadPoolExecutor(16) as pool:
        notes = dict(zip(tasks, pool.map(lambda name: (shelf / f"{name}.json").read_json(), tasks), strict=True))
    return [TypeAdapter(list[Tokenized]).validate_python([notes[name] for name in own]) for own in names]


def held_out(runs: Sequence[Run], shelf: Location, split: str) -> Iterator[Record]:
    for run in runs:
        rows = map(json.loads, ((shelf / f"{run.name}.held").read() or b"").splitlines())
        yield from (Record(text) for name, text in rows if name == split)


def count_in_train(hashes: np.ndarray, runs: Sequence[Run], shelf: Location) -> int:
    found = np.zeros(len(hashes), dtype=bool)
    for run in runs:
        found |= np.isin(hashes, np.frombuffer((shelf / f"{run.name}.hashes").read() or b"", dtype="<i8"))
    return int(found.sum())


class _Tokenizing:
    def __init__(self, split: Split, spelling: Spelling, shelf: Location) -> None:
        self._split, self._spelling, self._shelf = split, spelling, shelf
        self._tokenizer = tokenizers.Tokenizer.from_str(spelling.tokenizer)
        self._tokenizer.encode_special_tokens = True
        self._dtype = "<u2" if self._tokenizer.get_vocab_size() <= 1 << 16 else "<u4"

    def __call__(self, task: tuple[str, Piece, bool]) -> bool:
        name, piece, alone = task
        if not piece.is_in_reach:
            return False
        leftovers, lengths, content = Leftovers(), Counter[int](), hashlib.sha256()
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            paths = [Path(folder, ending) for ending in _FILES[:-1]]
            with paths[0].open("wb") as tokens, paths[1].open("wb") as hashes, paths[2].open("w") as held:

                def training() -> Iterator[Record]:
                    for split, text, own in dealt(piece, self._split, alone, leftovers):
                        if split == "train":
                            hashes.write(own.to_bytes(8, "little", signed=True))
                            yield Record(text)
                        else:
                            held.write(json.dumps([split, text]) + "\n")

                for encodings in ahead(self._encode, in_chunks(training(), *_CHUNK)):
                    lengths.update(map(len, encodings))
                    content.update(run := self._joined(encodings))
                    tokens.write(run)
                count = tokens.tell() // np.dtype(self._dtype).itemsize
            leftovers.refuse_bad_rows(piece.reading)
            for path in paths:
                (self._shelf / f"{name}.{path.name}").upload(path)
        found = Tokenized(Run(name, self._dtype, count), content.hexdigest()[:24], dict(lengths), leftovers)
        (self._shelf / f"{name}.json").write_json(dataclasses.asdict(found))
        return True

    def _encode(self, records: Sequence[Record]) -> list[tokenizers.Encoding]:
        return list(self._tokenizer.encode_batch_fast([record.text for record in records], add_special_tokens=False))

    def _joined(self, encodings: Sequence[tokenizers.Encoding]) -> bytes:
        parts = (part for each in encodings for part in (self._spelling.before, each.ids, self._spelling.after))
        return np.fromiter(itertools.chain.from_iterable(parts), dtype=self._dtype).tobytes()
