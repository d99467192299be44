"""Read, split and tokenize a job's data once, and keep the result under the hash of what went in."""

import dataclasses
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from raytrain.config.job import Data
from raytrain.data.reading import Leftovers, in_chunks, read_records
from raytrain.data.records import Column, Encoded, Encoder, Record
from raytrain.data.shards import Shard, Shards, ShardWriter
from raytrain.data.sources import Source, find_sources
from raytrain.data.splits import SPLITS, SplitIndex
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, file_digest

SHARD_FORMAT = 1
MAX_LABELS = 50_000

# Records and characters in a chunk. A chunk of dev or test is also the unit of work that workers share out.
TRAIN_CHUNK = (4096, 1_000_000)
EVALUATION_CHUNK = (128, 100_000)


@dataclass(frozen=True)
class SplitSummary:
    records: int
    shards: list[Shard]
    labels: dict[str, int]
    lengths: dict[str, int]
    """Tokens in a record: `median`, `p95`, `longest` and `total`."""
    truncated: int
    windowed: int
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


@dataclass(frozen=True)
class Prepared:
    location: Location
    summary: Summary
    files: dict[str, str]
    """The SHA-256 of each input file."""

    def open(self) -> dict[str, Shards]:
        folder = self.location.fetch()
        return {name: Shards(folder, split.shards) for name, split in self.summary.splits.items()}


def prepare(data: Data, task: Encoder, storage: Location) -> Prepared:
    sources = {name: find_sources(getattr(data, name), data.root) for name in SPLITS}
    try:
        files = {source.name: file_digest(source.path) for split in sources.values() for source in split}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # The last two parts of a name count: they can decide the format and the label.
    inputs = [[(s.name.split("/")[-2:], s.listed, files[s.name]) for s in split] for split in sources.values()]
    settings = data.model_dump(mode="json", exclude={"root", *SPLITS})
    key = digest([SHARD_FORMAT, inputs, settings, task.signature()])

    def build(folder: Path) -> None:
        summary = _build(data, sources, task, folder)
        (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(summary)))

    location = cached(storage, "data", key, build)
    return Prepared(location, TypeAdapter(Summary).validate_python((location / "summary.json").read_json()), files)


def _build(data: Data, sources: dict[str, list[Source]], task: Encoder, folder: Path) -> Summary:
    leftovers = Leftovers()
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        closing(SplitIndex(Path(scratch), data.split)) as index,
    ):
        spool = Path(scratch, "records.jsonl")
        found = _spool(data, sources, task, leftovers, index, spool)
        leftovers.refuse_bad_rows(data)
        index.hold_out()

        def records(split: str) -> Iterator[Record]:
            with spool.open("rb") as lines:
                yield from (Record.from_json(line) for line, s in zip(lines, index.splits(), strict=True) if s == split)

        sizes = Counter(index.splits())
        _refuse_empty_splits(data, sizes, leftovers)
        task = task.with_labels(found)
        splits = {
            name: _tokenize(name, records(name), task, folder, index.overlap(name) if name != "train" else 0)
            for name in SPLITS
            if sizes[name]
        }
    return Summary(splits, {label: splits["train"].labels.get(label, 0) for label in found}, leftovers)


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


def _tokenize(name: str, records: Iterable[Record], task: Encoder, folder: Path, also_in_train: int) -> SplitSummary:
    labels: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    truncated = windowed = 0
    with closing(ShardWriter(folder, name)) as writer:
        for encoded in _encode_ahead(task, in_chunks(records, *(TRAIN_CHUNK if name == "train" else EVALUATION_CHUNK))):
            labels.update(label for item in encoded for label in task.labels_in(item.record))
            lengths.update(item.tokens for item in encoded)
            truncated += sum(item.truncated for item in encoded)
            windowed += sum(len(item.examples) > 1 for item in encoded)
            if name == "train":
                writer.add(task.pack([example for item in encoded for example in item.examples]))
            else:
                writer.add_with_records(encoded)
    content = writer.content.hexdigest()[:24]
    return SplitSummary(
        lengths.total(), writer.shards, dict(labels), _describe(lengths), truncated, windowed, also_in_train, content
    )


def _encode_ahead(task: Encoder, chunks: Iterable[list[Record]]) -> Iterator[list[Encoded]]:
    """The tokenizer spreads a chunk over all cores; meanwhile this thread reads the next and writes the last."""
    with ThreadPoolExecutor(1) as pool:
        running = None
        for chunk in chunks:
            running, finished = pool.submit(task.encode, chunk), running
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
