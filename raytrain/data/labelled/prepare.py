"""Read, split and tokenize a job's data once, and keep the result under the hash of what went in."""

import dataclasses
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from raytrain.config.data import Data, ReadOptions
from raytrain.data.corpus.prepare import PrepareOptions, prepare_corpus
from raytrain.data.io.collection import passages_of, tables_of
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.labelled.encoding import DistillData, refuse_empty_splits, write_split
from raytrain.data.labelled.splits import POOL, SPLITS, SplitIndex
from raytrain.data.labels import plain_number
from raytrain.data.prepared import Prepared, Summary
from raytrain.data.records import Column, CorpusEncoder, Encoder, Record, TraitCounter
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.location import file_digest

MAX_LABELS = 50_000


def prepare(
    data: Data,
    task: Encoder,
    storage: Location,
    lessons: DistillData | None = None,
    prepare_options: PrepareOptions = PrepareOptions(),
) -> Prepared:
    if isinstance(task, CorpusEncoder) and task.corpus_encoding():
        if lessons and lessons.pool:
            raise InputError(
                "A language model's texts need no labels. Put distill.unlabeled in data.train or data.mix."
            )
        return prepare_corpus(data, task, storage, prepare_options)
    if data.mix or data.terms:
        raise InputError(
            f"data.{'mix' if data.mix else 'terms'} is for pretraining on a corpus, which this task does not do."
        )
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
    key = [inputs, settings, teaching, task.signature()]
    return Prepared.once(storage, key, lambda folder: _build(data, sources, task, folder, lessons), files)


def _build(
    data: Data, sources: dict[str, list[Source]], task: Encoder, folder: Path, lessons: DistillData | None
) -> Summary:
    leftovers, scratch = ReadReport(), folder / "scratch"  # not a private folder: a teammate may have to clear it
    scratch.mkdir()
    with closing(SplitIndex(scratch, data.split)) as index:
        spool = scratch / "records.jsonl"
        found, traits = _spool(data, {name: sources[name] for name in SPLITS}, task, leftovers, index, spool)
        leftovers.refuse_bad_rows(data)
        if not task.labels and found.keys() - set(task.with_labels(found).labels):
            # Some labels are spellings of others. Knowing them, the task reads each record as it would a clean one.
            index.close()
            shutil.rmtree(scratch)
            return _build(data, sources, task.with_labels(found), folder, lessons)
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
        refuse_empty_splits(data, sizes, leftovers)
        task = task.with_labels(found)
        if isinstance(task, TraitCounter):
            task = task.with_traits(traits)
        splits = {}
        for name in filter(sizes.get, SPLITS):
            overlap, passages = (0, iter(())) if name == "train" else (index.overlap(name), passages_of(data))
            splits[name] = write_split(name, records(name), passages, task, folder, overlap, lessons)
    shutil.rmtree(scratch)
    pool = {"kept": sizes[POOL], "held_out": sizes["held_out"], "repeated": sizes["repeated"]} if sources[POOL] else {}
    counts = {label: splits["train"].labels.get(label, 0) for label in found}
    return Summary(splits, counts, leftovers, pool, traits=dict(traits))


def _spool(
    data: Data, sources: dict[str, list[Source]], task: Encoder, leftovers: ReadReport, index: SplitIndex, spool: Path
) -> tuple[Counter[str], Counter[str]]:
    """Parse every file once into `spool` and `index`, and count the labels and train's traits."""
    found: Counter[str] = Counter()
    traits: Counter[str] = Counter()
    counter = task if isinstance(task, TraitCounter) else None
    with spool.open("w", encoding="utf-8") as lines:
        for split, files in sources.items():
            group = [Column("data.split.group", (data.split.group,))] if data.split.group and split == "train" else []
            for record, cells in read_records(files, task, data, leftovers, also=group):
                labels = task.labels_in(record)
                found.update(labels)
                traits.update(counter.traits_in(record) if counter and split == "train" else ())
                if len(found) > MAX_LABELS:
                    raise InputError(f"There are over {MAX_LABELS:,} labels. Does data.label name the right column?")
                unit = str(cells[0]) if cells and cells[0] else None
                if unit and task.rules != 1:  # patient 12 is 12.0 in a file that has been through a data frame
                    unit = plain_number(unit.strip()) or None
                index.add(split, record, min(labels, default=""), unit)
                lines.write(record.to_json() + "\n")
    return found, traits


def _spool_pool(
    reading: ReadOptions, sources: list[Source], task: Encoder, leftovers: ReadReport, index: SplitIndex, spool: Path
) -> None:
    try:
        with spool.open("a", encoding="utf-8") as lines:
            for record in _pool_records(reading, sources, task, leftovers):
                if record.text.strip():
                    index.add(POOL, record, "", None)
                    lines.write(record.to_json() + "\n")
        leftovers.refuse_bad_rows(reading)
    except InputError as error:
        raise InputError(f"{error}\nFor distill.unlabeled, the keys of `data` go under distill.reading.") from None
    index.weed_pool()


def _pool_records(
    reading: ReadOptions, sources: list[Source], task: Encoder, leftovers: ReadReport
) -> Iterator[Record]:
    """The first release changed a document's line ends to line feeds, whatever the task."""
    for source in sources:
        changes_line_ends = task.rules == 1 and source.suffix in (".txt", ".md")
        for record, _ in read_records([source], task, reading, leftovers, labelled=False):
            yield dataclasses.replace(record, text=re.sub(r"\r\n?", "\n", record.text)) if changes_line_ends else record
