"""Read, split and tokenize a job's data once, and keep the result under the hash of what went in."""

import dataclasses
import functools
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from raytrain.config.data import Data, Reading
from raytrain.data.collection import passages_of, tables_of
from raytrain.data.reading import Leftovers, in_chunks, read_records
from raytrain.data.records import Column, Encoded, Encoder, Record
from raytrain.data.shards import Shard, Shards, ShardWriter
from raytrain.data.sources import Source, find_sources
from raytrain.data.splits import POOL, SPLITS, SplitIndex
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, file_digest

SHARD_FORMAT = 3
MAX_LABELS = 50_000

# Records and characters in a chunk. A chunk of dev or test is also the unit of work that workers share out.
TRAIN_CHUNK = (4096, 1_000_000)
EVALUATION_CHUNK = (128, 100_000)


@dataclass(frozen=True)
class Lessons:
    """What distillation adds to the training data."""

    pool: tuple[str, ...]
    reading: Reading
    with_records: bool
    """Whether training examples keep their records, for a teacher to read."""


@dataclass(frozen=True)
class SplitSummary:
    records: int
    shards: list[Shard]
    labels: dict[str, int]
    lengths: dict[str, int]
    """Tokens in a record: `median`, `p95`, `longest` and `total`."""
    truncated: int
    windowed: int
    cautions: dict[str, int]
    also_in_train: int
    content: str
    """A hash of the examples themselves."""

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)


@dataclass(frozen=True)
class Summary:
    splits: dict[str, SplitSummary]
    label_counts: dict[str, int]
    """Every label of any split, with its count in train."""
    leftovers: Leftovers
    pool: dict[str, int]
    """Unlabelled texts: `kept`, which count as train, `held_out` and `repeated`. Empty if there is no pool."""


@dataclass(frozen=True)
class Prepared:
    location: Location
    summary: Summary
    files: dict[str, str]
    """The SHA-256 of each input file."""

    def open(self) -> dict[str, Shards]:
        folder = self.location.fetch()
        return {name: Shards(folder, split.shards) for name, split in self.summary.splits.items()}


def prepare(data: Data, task: Encoder, storage: Location, lessons: Lessons | None = None) -> Prepared:
    sources = {name: find_sources(getattr(data, name), data.root) for name in SPLITS}
    sources[POOL] = find_sources(lessons.pool if lessons else (), data.root)
    read = [[each for source in split for each in (source, *source.partners)] for split in sources.values()]
    read.append(tables_of(data, "corpus", "queries"))
    try:
        files = {source.name: file_digest(source.path) for split in read for source in split}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # The last two parts of a name count: they can decide the format and the label.
    inputs = [[(s.name.split("/")[-2:], s.listed, files[s.name]) for s in split] for split in read]
    settings = data.model_dump(mode="json", exclude={"root", *SPLITS})
    teaching = lessons and [lessons.reading.model_dump(mode="json"), lessons.with_records]
    key = digest([SHARD_FORMAT, inputs, settings, teaching, task.signature()])

    def build(folder: Path) -> None:
        summary = _build(data, sources, task, folder, lessons)
        (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(summary)))

    location = cached(storage, "data", key, build)
    return Prepared(location, TypeAdapter(Summary).validate_python((location / "summary.json").read_json()), files)


def _build(
    data: Data, sources: dict[str, list[Source]], task: Encoder, folder: Path, lessons: Lessons | None
) -> Summary:
    leftovers = Leftovers()
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        closing(SplitIndex(Path(scratch), data.split)) as index,
    ):
        spool = Path(scratch, "records.jsonl")
        found = _spool(data, {name: sources[name] for name in SPLITS}, task, leftovers, index, spool)
        leftovers.refuse_bad_rows(data)
        index.hold_out()
        if lessons and sources[POOL]:
            _spool_pool(lessons.reading, sources[POOL], task, leftovers, index, spool)

        def records(split: str) -> Iterator[Record]:
            wanted = (split, POOL) if split == "train" else (split,)
            with spool.open("rb") as lines:
                yield from (
                    Record.from_json(line) for line, s in zip(lines, index.splits(), strict=True) if s in wanted
                )

        sizes = Counter(index.splits())
        _refuse_empty_splits(data, sizes, leftovers)
        task = task.with_labels(found)
        splits = {}
        for name in filter(sizes.get, SPLITS):
            overlap, passages = (0, iter(())) if name == "train" else (index.overlap(name), passages_of(data))
            splits[name] = _tokenize(name, records(name), passages, task, folder, overlap, lessons)
    pool = {"kept": sizes[POOL], "held_out": sizes["held_out"], "repeated": sizes["repeated"]} if sources[POOL] else {}
    return Summary(splits, {label: splits["train"].labels.get(label, 0) for label in found}, leftovers, pool)


def _spool(
    data: Data, sources: dict[str, list[Source]], task: Encoder, leftovers: Leftovers, index: SplitIndex, spool: Path
) -> Counter[str]:
    """Parse every file once into `spool` and `index`, and count the labels."""
    found: Counter[str] = Counter()
    with spool.open("w", encoding="utf-8") as lines:
        for split, files in sources.items():
            group = [Column("data.split.group", (data.split.group,))] if data.split.group and split == "train" else []
            for record, cells in read_records(files, task, data, leftovers, also=group):
                labels = task.labels_in(record)
                found.update(labels)
                if len(found) > MAX_LABELS:
                    raise InputError(f"There are over {MAX_LABELS:,} labels. Does data.label name the right column?")
                index.add(split, record, min(labels, default=""), str(cells[0]) if cells and cells[0] else None)
                lines.write(record.to_json() + "\n")
    return found


def _spool_pool(
    reading: Reading, sources: list[Source], task: Encoder, leftovers: Leftovers, index: SplitIndex, spool: Path
) -> None:
    try:
        with spool.open("a", encoding="utf-8") as lines:
            for record, _ in read_records(sources, task, reading, leftovers, labelled=False):
                if record.text.strip():
                    index.add(POOL, record, "", None)
                    lines.write(record.to_json() + "\n")
        leftovers.refuse_bad_rows(reading)
    except InputError as error:
        raise InputError(f"{error}\nFor distill.unlabeled, the keys of `data` go under distill.reading.") from None
    index.weed_pool()


def _refuse_empty_splits(data: Data, sizes: Counter[str], leftovers: Leftovers) -> None:
    for name in SPLITS:
        if not sizes[name] and getattr(data, name):
            reason = f" Its rows are bad:{leftovers.listing()}" if leftovers.bad_count else ""
            advice = "" if name == "train" else f" Remove it, or cut {name} from train with data.split."
            raise InputError(f"data.{name} ({', '.join(getattr(data, name))}) has no records.{advice}{reason}")
        if not sizes[name] and getattr(data.split, name):
            raise InputError(
                f"data.split.{name} comes out empty: train has too few distinct records or groups to share. "
                "If a file is one long document, set data.unit to line or paragraph."
            )


def _tokenize(
    name: str,
    records: Iterable[Record],
    passages: Iterable[Record],
    task: Encoder,
    folder: Path,
    also_in_train: int,
    lessons: Lessons | None,
) -> SplitSummary:
    """`passages` are stored behind the records, and not counted among them."""
    with_records = name != "train" or bool(lessons and lessons.with_records)
    taught = name == "train" and lessons and task.blank_answer is not None
    encode = functools.partial(_encode_with_gold, task) if taught else task.encode
    labels: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    cautions: Counter[str] = Counter()
    truncated = windowed = 0
    with closing(ShardWriter(folder, name)) as writer:
        for encoded in _encode_ahead(encode, in_chunks(records, *(EVALUATION_CHUNK if with_records else TRAIN_CHUNK))):
            answered = (item.record for item in encoded if item.record.answer is not None)
            labels.update(label for record in answered for label in task.labels_in(record))
            lengths.update(item.tokens for item in encoded)
            truncated += sum(item.truncated for item in encoded)
            windowed += sum(len(item.examples) > 1 for item in encoded)
            cautions.update(item.caution for item in encoded if item.caution)
            if with_records:
                writer.add_with_records(encoded)
            else:
                writer.add(task.pack([example for item in encoded for example in item.examples]))
        for encoded in _encode_ahead(encode, in_chunks(passages, *EVALUATION_CHUNK)):
            writer.add_with_records(encoded)
    counts = truncated, windowed, dict(cautions), also_in_train
    content = writer.content.hexdigest()[:24]
    return SplitSummary(lengths.total(), writer.shards, dict(labels), _describe(lengths), *counts, content)


def _encode_with_gold(task: Encoder, records: Sequence[Record]) -> list[Encoded]:
    """A text of the pool gets a blank answer, so that all examples have one shape. `gold` tells them apart."""
    filled = [dataclasses.replace(each, answer=task.blank_answer) if each.answer is None else each for each in records]
    encoded = []
    for record, item in zip(records, task.encode(filled), strict=True):
        gold = {"gold": np.array([record.answer is not None], dtype=np.int8)}
        encoded.append(dataclasses.replace(item, record=record, examples=[each | gold for each in item.examples]))
    return encoded


def _encode_ahead(
    encode: Callable[[Sequence[Record]], list[Encoded]], chunks: Iterable[list[Record]]
) -> Iterator[list[Encoded]]:
    """The tokenizer spreads a chunk over all cores; meanwhile this thread reads the next and writes the last."""
    with ThreadPoolExecutor(1) as pool:
        running = None
        for chunk in chunks:
            running, finished = pool.submit(encode, chunk), running
            if finished:
                yield finished.result()
        if running:
            yield running.result()


def _describe(lengths: Counter[int]) -> dict[str, int]:
    def quantile(share: float) -> int:
        left = share * lengths.total()
        return next(length for length in sorted(lengths) if (left := left - lengths[length]) <= 0)

    total = sum(length * count for length, count in lengths.items())
    return {"median": quantile(0.5), "p95": quantile(0.95), "longest": max(lengths), "total": total}
