"""A job's data once it is tokenized, and what was found on the way."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from raytrain.data.corpus.blocks import Blocks, Tokens
from raytrain.data.corpus.tokens import TokenFile, cache_dir_in
from raytrain.data.io.reading import ReadReport
from raytrain.data.labelled.shards import Shard, Shards
from raytrain.data.records import CorpusEncoder, Encoder
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, parsed

SHARD_FORMAT = 5


@dataclass(frozen=True)
class SplitSummary:
    records: int
    examples: int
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


@dataclass(frozen=True)
class Summary:
    splits: dict[str, SplitSummary]
    label_counts: dict[str, int]
    """Every label of any split, with its count in train."""
    leftovers: ReadReport
    pool: dict[str, int]
    """Unlabelled texts: `kept`, which count as train, `held_out` and `repeated`. Empty if there is no pool."""
    corpora: list[list[TokenFile]] = dataclasses.field(default_factory=list)
    """Where a language model's training text is. Its train split then has no shards."""
    terms: str | None = None
    """The hash of `data.terms`."""
    traits: dict[str, int] = dataclasses.field(default_factory=dict)
    """The task's `traits_in`, counted over train."""


@dataclass(frozen=True)
class Prepared:
    storage: Location
    location: Location
    summary: Summary
    files: dict[str, str]
    """The SHA-256 of each input file or, for a corpus in S3, its ETag."""

    @classmethod
    def empty(cls, storage: Location, files: dict[str, str]) -> "Prepared":
        return cls(storage, storage, Summary({}, {}, ReadReport(), {}), files)

    @classmethod
    def once(
        cls, storage: Location, key: object, build: Callable[[Path], Summary], files: dict[str, str]
    ) -> "Prepared":
        """From the cache, where `build` puts it unless it is there."""

        def fill(folder: Path) -> None:
            (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(build(folder))))

        location = cached(storage, "data", digest([SHARD_FORMAT, key]), fill, _files_of)
        return cls(
            storage, location, TypeAdapter(Summary).validate_python((location / "summary.json").read_json()), files
        )

    def open(self) -> dict[str, Shards]:
        folder = self.location.fetch()
        return {name: Shards(folder, split.shards) for name, split in self.summary.splits.items() if split.shards}

    def tokens(self) -> Tokens:
        return Tokens(cache_dir_in(self.storage), self.summary.corpora)

    def training_examples(self, task: Encoder) -> Shards | Blocks:
        if self.summary.corpora and isinstance(task, CorpusEncoder):
            return Blocks(self.tokens(), *task.window())
        return self.open()["train"]

    def terms(self) -> list[str]:
        return list((self.location / "terms.json").read_json()) if self.summary.terms else []


def _files_of(folder: Location) -> list[str]:
    summary = parsed((folder / "summary.json").read()) or {"splits": {}}
    shards = [shard["file"] for split in summary["splits"].values() for shard in split["shards"]]
    return ["summary.json", *shards, *(["terms.json"] if summary.get("terms") else [])]


def describe_lengths(lengths: Counter[int]) -> dict[str, int]:
    def quantile(share: float) -> int:
        left = share * lengths.total()
        return next(length for length in sorted(lengths) if (left := left - lengths[length]) <= 0)

    total = sum(length * count for length, count in lengths.items())
    return {"median": quantile(0.5), "p95": quantile(0.95), "longest": max(lengths), "total": total}
