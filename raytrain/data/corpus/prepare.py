"""A language model's data: its corpora as runs of tokens, and its held-out documents as shards."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.corpus.blocks import blocks_in
from raytrain.data.corpus.partitions import Partition, contents_of, partition_sources
from raytrain.data.corpus.tokens import Tokenized, cache_dir_in, count_in_train, held_out, tokenize
from raytrain.data.executor import Executor, map_serially
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import find_sources
from raytrain.data.labelled.encoding import UNKNOWN_IN_TEXT, refuse_empty_splits, write_split
from raytrain.data.labelled.splits import text_hash
from raytrain.data.prepared import Prepared, SplitSummary, Summary, describe_lengths
from raytrain.data.records import CorpusEncoder, Encoder, Record
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.location import digest

MAX_TERMS = 200_000


@dataclass(frozen=True)
class PrepareOptions:
    """Who tokenizes a corpus, and how much of it."""

    spread: Executor = map_serially
    note: Callable[[str], object] = lambda text: None
    sample: bool = False
    """Whether the first piece of each corpus will do, to try a job on."""


def partitions_of(data: Data) -> dict[str, list[Partition]]:
    return {name: partition_sources(find_sources(each.train, each.root), each) for name, each in data.corpora.items()}


def prepare_corpus(data: Data, task: Encoder, storage: Location, prepare_options: PrepareOptions) -> Prepared:
    assert isinstance(task, CorpusEncoder)
    encoding = task.corpus_encoding()
    assert encoding
    corpora = {name: pieces[:1] if prepare_options.sample else pieces for name, pieces in partitions_of(data).items()}
    held = {name: partition_sources(find_sources(getattr(data, name), data.root), data) for name in ("dev", "test")}
    terms = partition_sources(find_sources(data.terms, data.root), ReadOptions(format="text", unit="line"))
    shelf = cache_dir_in(storage)
    found = tokenize(list(corpora.values()), data.split, encoding, shelf, prepare_options.spread, prepare_options.note)
    runs = [each.run for corpus in found for each in corpus]
    for reading, corpus in zip(data.corpora.values(), found, strict=True):
        for each in corpus:
            each.leftovers.refuse_bad_rows(reading)

    def build(folder: Path) -> Summary:
        leftovers = ReadReport()
        for each in itertools.chain.from_iterable(found):
            leftovers.take_in(each.leftovers)

        def records(name: str, leftovers: ReadReport) -> Iterator[Record]:
            if getattr(data.split, name):
                yield from held_out(runs, shelf, name)
            yield from (Record(text) for piece in held[name] for text, _ in piece.documents(leftovers))

        hashes, unread = {}, ReadReport()
        for name in held:
            hashes[name] = np.array([text_hash(data.split.seed, each.text) for each in records(name, unread)], np.int64)
        unread.refuse_bad_rows(data)
        leftovers.take_in(unread)
        sizes = Counter({name: len(each) for name, each in hashes.items()} | {"train": sum(run.tokens for run in runs)})
        refuse_empty_splits(data, sizes, leftovers)
        splits = {"train": _train_split(dict(zip(corpora, found, strict=True)), task)}
        for name in filter(sizes.get, held):
            overlap = count_in_train(hashes[name], runs, shelf)
            splits[name] = write_split(name, records(name, ReadReport()), (), task, folder, overlap)
        listed = [[each.run for each in corpus] for corpus in found]
        return Summary(splits, {}, leftovers, {}, listed, _write_terms(terms, folder) if terms else None)

    others = [[piece.key for piece in pieces] for pieces in (*held.values(), terms)]
    key = [[[each.run.name for each in corpus] for corpus in found], others, data.bad_rows, task.signature()]
    files = contents_of([piece for pieces in (*corpora.values(), *held.values(), terms) for piece in pieces])
    return Prepared.once(storage, key, build, files)


def _train_split(corpora: Mapping[str, list[Tokenized]], task: CorpusEncoder) -> SplitSummary:
    lengths, blocks, (size, stride) = Counter[int](), 0, task.window()
    for name, corpus in corpora.items():
        if not (own := sum(blocks_in(each.run, size, stride) for each in corpus)):
            raise InputError(f"The corpus {name} has no text to train on.")
        blocks += own
        for each in corpus:
            lengths.update(each.lengths)
    windowed = sum(count for length, count in lengths.items() if length > size)
    content = digest([[each.content for each in corpus] for corpus in corpora.values()])
    cautions = {UNKNOWN_IN_TEXT: sum(each.with_unknowns for corpus in corpora.values() for each in corpus)}
    return SplitSummary(lengths.total(), blocks, [], {}, describe_lengths(lengths), 0, windowed, cautions, 0, content)


def _write_terms(pieces: Sequence[Partition], folder: Path) -> str:
    lines = (" ".join(text.split()) for piece in pieces for text, _ in piece.documents(ReadReport()))
    terms = list(itertools.islice(lines, MAX_TERMS + 1))
    if not 0 < len(terms) <= MAX_TERMS:
        raise InputError(f"data.terms must have from 1 to {MAX_TERMS:,} lines.")
    (folder / "terms.json").write_text(json.dumps(terms := sorted(set(terms))))
    return digest(terms)
