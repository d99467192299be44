"""A job's data once it is tokenized, and what was found on the way."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from raytrain.data.corpus.blocks import Blocks, TokenReader
from raytrain.data.corpus.tokens import TokenFile, cache_dir_in
from raytrain.data.io.reading import ReadReport
from raytrain.data.records import CorpusEncoder, Encoder
from raytrain.data.shards import Shard, Shards
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, parse_json

SHARD_FORMAT = 5
"""Raising this makes every job prepare its data again."""


@dataclass(frozen=True)
class SplitSummary:
    """The counts and the files of train, dev or test."""

    records: int
    examples: int
    shards: list[Shard]
    labels: dict[str, int]
    lengths: dict[str, int]
    """The tokens in a record, as `median`, `p95`, `longest` and `total`."""
    truncated: int
    windowed: int
    """How many records were cut into several examples."""
    cautions: dict[str, int]
    """How many records each warning applies to."""
    also_in_train: int
    """How many records of a held-out split have a text that is in train too."""
    content: str
    """A hash of the examples themselves."""


@dataclass(frozen=True)
class Summary:
    """All that is known of prepared data without opening its shards. It is stored as `summary.json`."""

    splits: dict[str, SplitSummary]
    label_counts: dict[str, int]
    """Every label of any split, with its count in train."""
    leftovers: ReadReport
    """The report on bad, skipped and repaired rows."""
    pool: dict[str, int]
    """The counts of unlabelled texts, if there are any: `kept`, which count as train, `held_out` and `repeated`."""
    corpora: list[list[TokenFile]] = dataclasses.field(default_factory=list)
    """The token files of each of a language model's corpora. Its train split then has no shards."""
    terms: str | None = None
    """The hash of `data.terms`."""
    traits: dict[str, int] = dataclasses.field(default_factory=dict)
    """The task's `traits_in`, counted over train."""
    mixture: list[int] = dataclasses.field(default_factory=list)
    """For labelled data in `data.mix`, how many training examples each entry has. They are stored in that order."""


@dataclass(frozen=True)
class Prepared:
    """A job's tokenized data in the storage's cache. It is small, and can be sent to any node to be opened there."""

    storage: Location
    location: Location
    summary: Summary
    files: dict[str, str]
    """The SHA-256 of each input file or, for a corpus in S3, its ETag."""

    @classmethod
    def empty(cls, storage: Location, files: dict[str, str]) -> "Prepared":
        return cls(storage, storage, Summary({}, {}, ReadReport(), {}), files)

    @classmethod
    def from_cache(
        cls, storage: Location, key: object, build: Callable[[Path], Summary], files: dict[str, str]
    ) -> "Prepared":
        """Return the data for `key`, calling `build` to fill its folder unless the cache has it."""

        def fill(folder: Path) -> None:
            (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(build(folder))))

        location = cached(storage, "data", digest([SHARD_FORMAT, key]), fill, _required_files)
        summary = TypeAdapter(Summary).validate_python((location / "summary.json").read_json())
        return cls(storage, location, summary, files)

    def open(self) -> dict[str, Shards]:
        """Return the shards of each split, downloading them to this node if they are remote."""
        folder = self.location.fetch()
        return {name: Shards(folder, split.shards) for name, split in self.summary.splits.items() if split.shards}

    def tokens(self) -> TokenReader:
        """Return a reader of the token files of a language model's corpora."""
        return TokenReader(cache_dir_in(self.storage), self.summary.corpora)

    def training_examples(self, task: Encoder) -> Shards | Blocks:
        if self.summary.corpora and isinstance(task, CorpusEncoder):
            return Blocks(self.tokens(), *task.window())
        return self.open()["train"]

    def terms(self) -> list[str]:
        return list((self.location / "terms.json").read_json()) if self.summary.terms else []


def _required_files(folder: Location) -> list[str]:
    summary = parse_json((folder / "summary.json").read()) or {"splits": {}}
    shards = [shard["file"] for split in summary["splits"].values() for shard in split["shards"]]
    return ["summary.json", *shards, *(["terms.json"] if summary.get("terms") else [])]


def describe_lengths(lengths: Counter[int]) -> dict[str, int]:
    """Summarise how many records have each length, for `SplitSummary.lengths`."""

    def quantile(share: float) -> int:
        remaining = share * lengths.total()
        for length in sorted(lengths):
            remaining -= lengths[length]
            if remaining <= 0:
                break
        return length

    total = sum(length * count for length, count in lengths.items())
    return {"median": quantile(0.5), "p95": quantile(0.95), "longest": max(lengths), "total": total}
