"""Preparing a language model's data: its corpora become token files, and its held-out documents become shards."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.corpus.blocks import blocks_in
from raytrain.data.corpus.partitions import Partition, file_hashes_of, partition_sources
from raytrain.data.corpus.tokens import TokenizedPartition, cache_dir_in, count_in_train, held_out_records, tokenize
from raytrain.data.executor import Executor, map_serially
from raytrain.data.io.formats import check_formats
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import find_sources
from raytrain.data.preparation.encoding import UNKNOWN_IN_TEXT, refuse_empty_splits, write_split
from raytrain.data.prepared import Prepared, SplitSummary, Summary, describe_lengths
from raytrain.data.records import CorpusEncoder, Encoder, Record
from raytrain.data.splits import text_hash
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.location import digest

MAX_TERMS = 200_000


@dataclass(frozen=True)
class PrepareOptions:
    """How to carry out the tokenizing of a corpus."""

    executor: Executor = map_serially
    note: Callable[[str], object] = lambda text: None
    """This is called with lines of progress for the user."""
    sample: bool = False
    """Whether to tokenize only the first partition of each corpus, which is enough to check a job."""


def partitions_of(data: Data) -> dict[str, list[Partition]]:
    """Return the partitions of each training corpus, by the corpus's name."""
    check_formats(data)
    return {name: partition_sources(find_sources(each.train, each.root), each) for name, each in data.corpora.items()}


def prepare_corpus(data: Data, task: Encoder, storage: Location, prepare_options: PrepareOptions) -> Prepared:
    """Return a language model's data, tokenizing only what the cache lacks."""
    assert isinstance(task, CorpusEncoder)
    encoding = task.corpus_encoding()
    assert encoding
    corpora = partitions_of(data)
    if prepare_options.sample:
        corpora = {name: partitions[:1] for name, partitions in corpora.items()}
    held_out = {name: partition_sources(find_sources(getattr(data, name), data.root), data) for name in ("dev", "test")}
    terms = partition_sources(find_sources(data.terms, data.root), ReadOptions(format="text", unit="line"))
    cache_dir = cache_dir_in(storage)
    tokenized = tokenize(
        list(corpora.values()), data.split, encoding, cache_dir, prepare_options.executor, prepare_options.note
    )
    for reading, corpus in zip(data.corpora.values(), tokenized, strict=True):
        for result in corpus:
            result.report.refuse_bad_rows(reading)
    files_by_corpus = [[result.file for result in corpus] for corpus in tokenized]
    token_files = list(itertools.chain.from_iterable(files_by_corpus))

    def records(name: str, report: ReadReport) -> Iterator[Record]:
        if getattr(data.split, name):
            yield from held_out_records(token_files, cache_dir, name)
        for partition in held_out[name]:
            yield from (Record(text) for text, _ in partition.documents(report))

    def build(folder: Path) -> Summary:
        report = ReadReport()
        for result in itertools.chain.from_iterable(tokenized):
            report.merge(result.report)
        hashes = {}
        held_out_report = ReadReport()
        for name in held_out:
            texts = (record.text for record in records(name, held_out_report))
            hashes[name] = np.array([text_hash(data.split.seed, text) for text in texts], np.int64)
        held_out_report.refuse_bad_rows(data)
        report.merge(held_out_report)
        sizes = Counter({name: len(hashes[name]) for name in held_out})
        sizes["train"] = sum(file.tokens for file in token_files)
        refuse_empty_splits(data, sizes, report)
        splits = {"train": _train_split(dict(zip(corpora, tokenized, strict=True)), task)}
        for name in filter(sizes.get, held_out):
            overlap = count_in_train(hashes[name], token_files, cache_dir)
            splits[name] = write_split(name, records(name, ReadReport()), (), task, folder, overlap)
        terms_hash = _write_terms(terms, folder) if terms else None
        return Summary(splits, label_counts={}, leftovers=report, pool={}, corpora=files_by_corpus, terms=terms_hash)

    others = [*held_out.values(), terms]
    key = [
        [[file.name for file in files] for files in files_by_corpus],
        [[partition.key for partition in partitions] for partitions in others],
        data.bad_rows,
        task.signature(),
    ]
    inputs = file_hashes_of([partition for partitions in (*corpora.values(), *others) for partition in partitions])
    return Prepared.from_cache(storage, key, build, inputs)


def _train_split(corpora: Mapping[str, list[TokenizedPartition]], task: CorpusEncoder) -> SplitSummary:
    size, stride = task.window()
    lengths: Counter[int] = Counter()
    blocks = with_unknowns = 0
    for name, corpus in corpora.items():
        corpus_blocks = sum(blocks_in(result.file, size, stride) for result in corpus)
        if not corpus_blocks:
            raise InputError(f"The corpus {name} has no text to train on.")
        blocks += corpus_blocks
        for result in corpus:
            lengths.update(result.lengths)
            with_unknowns += result.with_unknowns
    return SplitSummary(
        records=lengths.total(),
        examples=blocks,
        shards=[],
        labels={},
        lengths=describe_lengths(lengths),
        truncated=0,
        windowed=sum(count for length, count in lengths.items() if length > size),
        cautions={UNKNOWN_IN_TEXT: with_unknowns},
        also_in_train=0,
        content=digest([[result.content for result in corpus] for corpus in corpora.values()]),
    )


def _write_terms(partitions: Sequence[Partition], folder: Path) -> str:
    """Store the distinct lines of `data.terms`, and return their hash."""
    lines = (" ".join(text.split()) for partition in partitions for text, _ in partition.documents(ReadReport()))
    terms = list(itertools.islice(lines, MAX_TERMS + 1))
    if not 0 < len(terms) <= MAX_TERMS:
        raise InputError(f"data.terms must have from 1 to {MAX_TERMS:,} lines.")
    terms = sorted(set(terms))
    (folder / "terms.json").write_text(json.dumps(terms))
    return digest(terms)
