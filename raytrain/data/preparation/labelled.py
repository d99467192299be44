"""Reading, splitting and tokenizing a job's data once, and caching the result under the hash of what went in."""

import dataclasses
import itertools
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.collection import collection_sources, passages_of
from raytrain.data.io.formats import check_formats
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.labels import plain_number
from raytrain.data.preparation.corpus import PrepareOptions, prepare_corpus
from raytrain.data.preparation.encoding import DistillData, refuse_empty_splits, write_split
from raytrain.data.prepared import Prepared, Summary
from raytrain.data.records import Column, CorpusEncoder, Encoder, Mixer, Parser, Record, RecordAdder, TraitCounter
from raytrain.data.splits import POOL, SPLITS, SplitIndex
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import file_digest

MAX_LABELS = 50_000


def prepare(
    data: Data,
    task: Encoder,
    storage: Location,
    distill_data: DistillData | None = None,
    prepare_options: PrepareOptions = PrepareOptions(),
) -> Prepared:
    """Return a job's tokenized data, from the cache if it is there. A language model's goes to `prepare_corpus`."""
    check_formats(data)
    if distill_data:
        check_formats(distill_data.reading, "distill.reading")
    if isinstance(task, CorpusEncoder) and task.corpus_encoding():
        if distill_data and distill_data.pool:
            raise InputError(
                "A language model's texts need no labels. Put distill.unlabeled in data.train or data.mix."
            )
        if data.limit:
            raise InputError("data.limit is for labelled data. To train on less of a corpus, lower train.steps.")
        return prepare_corpus(data, task, storage, prepare_options)
    if (data.mix and not isinstance(task, Mixer)) or data.terms:
        raise InputError(
            f"data.{'mix' if data.mix else 'terms'} is for pretraining on a corpus, which this task does not do."
        )
    sources = _sources_of(data, SPLITS)
    sources[POOL] = find_sources(distill_data.pool if distill_data else (), data.root)
    groups = [[each for source in split for each in (source, *source.partners)] for split in sources.values()]
    groups.append(collection_sources(data, "corpus", "queries"))
    try:
        files = {source.name: file_digest(source.path) for group in groups for source in group}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # The last two parts of a name count: they can decide the format and the label.
    inputs = [[(each.name.split("/")[-2:], each.listed, files[each.name]) for each in group] for group in groups]
    settings = data.model_dump(mode="json", exclude={"root", *SPLITS})
    distill_settings = None
    if distill_data:
        distill_settings = [distill_data.reading.model_dump(mode="json"), distill_data.with_records]
    key = [inputs, settings, distill_settings, task.signature()]
    return Prepared.from_cache(storage, key, lambda folder: _build(data, sources, task, folder, distill_data), files)


def _sources_of(data: Data, splits: Sequence[str]) -> dict[str, list[Source]]:
    sources = {name: find_sources(getattr(data, name), data.root) for name in splits}
    if data.mix and "train" in sources:
        sources["train"] = [source for each in data.corpora.values() for source in find_sources(each.train, each.root)]
    return sources


def _readers(
    data: Data, split: str, files: list[Source], task: Encoder
) -> list[tuple[list[Source], Parser, ReadOptions]]:
    """Return a split's files with the way to read them. Each entry of a mixture has its own."""
    if not (data.mix and split == "train" and isinstance(task, Mixer)):
        return [(files, task, data)]
    return [(find_sources(each.train, each.root), task.for_source(name), each) for name, each in data.corpora.items()]


def _build(
    data: Data, sources: dict[str, list[Source]], task: Encoder, folder: Path, distill_data: DistillData | None
) -> Summary:
    """Parse every record into a scratch file, assign the splits, and then write each split's shards."""
    report = ReadReport()
    scratch = folder / "scratch"  # not a private folder: a teammate may have to clear it
    scratch.mkdir()
    with closing(SplitIndex(scratch, data.split)) as index:
        spool = scratch / "records.jsonl"
        label_counts, traits = _spool(data, {name: sources[name] for name in SPLITS}, task, report, index, spool)
        report.refuse_bad_rows(data)
        if not task.labels and label_counts.keys() - set(task.with_labels(label_counts).labels):
            # Some labels are variants of others. Knowing them, the task reads each record as it would a clean one.
            index.close()
            shutil.rmtree(scratch)
            return _build(data, sources, task.with_labels(label_counts), folder, distill_data)
        index.hold_out()
        if data.limit:
            index.limit(data.limit)
        if distill_data and sources[POOL]:
            _spool_pool(distill_data.reading, sources[POOL], task, report, index, spool)

        sizes = Counter(index.splits())
        refuse_empty_splits(data, sizes, report)
        mixture = _mixture_sizes(data, _spooled(spool, index, ["train"])) if data.mix else []
        task = task.with_labels(label_counts)
        if isinstance(task, TraitCounter):
            task = task.with_traits(traits)
        splits = {}
        for name in filter(sizes.get, SPLITS):
            overlap = 0 if name == "train" else index.overlap(name)
            passages = () if name == "train" else passages_of(data)
            records = _spooled(spool, index, [name, POOL] if name == "train" else [name])
            if name == "train" and isinstance(task, RecordAdder):
                records = itertools.chain(records, task.added_records())
            splits[name] = write_split(name, records, passages, task, folder, overlap, distill_data)
    shutil.rmtree(scratch)
    pool = {"kept": sizes[POOL], "held_out": sizes["held_out"], "repeated": sizes["repeated"]} if sources[POOL] else {}
    counts = {label: splits["train"].labels.get(label, 0) for label in label_counts}
    return Summary(splits, counts, report, pool, traits=dict(traits), mixture=mixture)


def _mixture_sizes(data: Data, train: Iterator[Record]) -> list[int]:
    sizes = Counter(record.extra for record in train)
    for name in data.mix:
        if not sizes[name]:
            raise InputError(f"data.mix.{name} has no records to train on.")
    return [sizes[name] for name in data.mix]


def records_of(data: Data, task: Encoder, splits: Sequence[str]) -> Iterator[Record]:
    """Yield the labelled records that a job with this data has in these splits. `task` must know its labels.

    Train's files are always read, since `data.split` takes from them. `left_out` are those beyond `data.limit`.
    """
    with scratch_folder() as scratch, closing(SplitIndex(scratch, data.split)) as index:
        spool = scratch / "records.jsonl"
        read = [name for name in SPLITS if name == "train" or name in splits]
        _spool(data, _sources_of(data, read), task, ReadReport(), index, spool)
        index.hold_out()
        if data.limit:
            index.limit(data.limit)
        yield from _spooled(spool, index, splits)


def _spooled(spool: Path, index: SplitIndex, splits: Sequence[str]) -> Iterator[Record]:
    with spool.open("rb") as lines:
        for line, assigned in zip(lines, index.splits(), strict=True):
            if assigned in splits:
                yield Record.from_json(line)


def _spool(
    data: Data, sources: dict[str, list[Source]], task: Encoder, report: ReadReport, index: SplitIndex, spool: Path
) -> tuple[Counter[str], Counter[str]]:
    """Parse every file once into `spool` and `index`, and count the labels and train's traits."""
    label_counts: Counter[str] = Counter()
    traits: Counter[str] = Counter()
    counter = task if isinstance(task, TraitCounter) else None
    with spool.open("w", encoding="utf-8") as lines:
        for split, files in sources.items():
            also = [Column("data.split.group", (data.split.group,))] if data.split.group and split == "train" else []
            readers = _readers(data, split, files, task)
            rows = (read_records(*reader, report, also=also) for reader in readers)
            for record, cells in itertools.chain.from_iterable(rows):
                labels = task.labels_in(record)
                label_counts.update(labels)
                if counter and split == "train":
                    traits.update(counter.traits_in(record))
                if len(label_counts) > MAX_LABELS:
                    raise InputError(f"There are over {MAX_LABELS:,} labels. Does data.label name the right column?")
                group = str(cells[0]) if cells and cells[0] else None
                if group and task.data_rules != 1:  # patient 12 is 12.0 in a file that has been through a data frame
                    group = plain_number(group.strip()) or None
                index.add(split, record, record.extra if data.mix else min(labels, default=""), group)
                lines.write(record.to_json() + "\n")
    return label_counts, traits


def _spool_pool(
    reading: ReadOptions, sources: list[Source], task: Encoder, report: ReadReport, index: SplitIndex, spool: Path
) -> None:
    """Append the unlabelled texts to `spool` and `index`, and mark those that are held out or repeated."""
    try:
        with spool.open("a", encoding="utf-8") as lines:
            for record in _pool_records(reading, sources, task, report):
                if record.text.strip():
                    index.add(POOL, record, "", None)
                    lines.write(record.to_json() + "\n")
        report.refuse_bad_rows(reading)
    except InputError as error:
        raise InputError(f"{error}\nFor distill.unlabeled, the keys of `data` go under distill.reading.") from None
    index.filter_pool()


def _pool_records(reading: ReadOptions, sources: list[Source], task: Encoder, report: ReadReport) -> Iterator[Record]:
    """Yield the unlabelled texts. The first release changed a document's line ends to line feeds, for any task."""
    for source in sources:
        changes_line_ends = task.data_rules == 1 and source.suffix in (".txt", ".md")
        for record, _ in read_records([source], task, reading, report, labelled=False):
            yield dataclasses.replace(record, text=re.sub(r"\r\n?", "\n", record.text)) if changes_line_ends else record
