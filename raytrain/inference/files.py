"""A file for a trained model to read."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.config.overrides import Overrides, change, parse_overrides
from raytrain.config.validation import validate
from raytrain.data.io.collection import passages_of
from raytrain.data.io.reading import ReadReport, in_chunks, read_records
from raytrain.data.io.sources import Source, find_sources, suffix_of
from raytrain.data.labelled.encoding import EVALUATION_CHUNK
from raytrain.data.records import Column, Record
from raytrain.errors import InputError
from raytrain.inference.metadata import is_about_use
from raytrain.inference.output import Answer, Entry, File, beside
from raytrain.inference.saved_model import SavedModel

Answering = Callable[[Iterator[list[Record]]], Iterable[list[Answer]]]
"""Takes chunks of records as it needs them, and gives their answers in the same order."""

_FILE = Column("--keep", ("file",), required=False)


def use_and_reading(overrides: Overrides) -> tuple[dict[str, Any], dict[str, Any]]:
    changes = parse_overrides(overrides)
    use = {key: value for key, value in changes.items() if is_about_use(key)}
    return use, {key: value for key, value in changes.items() if key not in use}


def reading_from(kept: dict[str, Any], overrides: Overrides) -> ReadOptions:
    use, changes = use_and_reading(overrides)
    for key in use:
        raise InputError(f"{key} is about the model, and only keys that say how to read a file fit here.")
    changes = {key.removeprefix("data."): value for key, value in changes.items()}
    if "label" in changes:  # its other name would count first
        kept.pop("target", None)
    change(kept, changes)
    return validate(ReadOptions, kept, "Override", "data.")


def labelled_records(model: SavedModel, file: File, overrides: Overrides, leftovers: ReadReport) -> Iterator[Record]:
    """A collection's passages come after them."""
    reading = _reading(model, file, overrides)
    yield from (record for _, record, _ in _rows(model, file, reading, leftovers, labelled=True))
    yield from passages_of(reading)


def answer_file(
    model: SavedModel,
    file: File,
    overrides: Overrides,
    keep: Sequence[str],
    answering: Answering,
    entry: Entry = beside,
) -> Iterator[Answer]:
    """An entry for each record. One that was found in a folder or by a glob keeps its `file` without being asked."""
    reading, names = _reading(model, file, overrides), [keep] if isinstance(keep, str) else keep
    if reading.bad_rows == "skip":
        raise InputError("predict answers every row, so that lines match up; it cannot skip bad ones.")
    waiting: deque[tuple[Record, Answer]] = deque()

    def records() -> Iterator[Record]:
        also = [_FILE, *(Column("--keep", (name,)) for name in names)]
        for source, record, (own, *cells) in _rows(model, file, reading, ReadReport(), labelled=False, also=also):
            place = {"file": own or source.within} if source.listed else {}
            waiting.append((record, place | dict(zip(names, cells, strict=True))))
            yield record

    for answers in answering(in_chunks(records(), *EVALUATION_CHUNK)):
        for answer in answers:
            yield entry(*waiting.popleft(), answer)


def _reading(model: SavedModel, file: File, overrides: Overrides) -> ReadOptions:
    kept = model.description.reading.carried_over(suffix_of(os.fspath(file)) == model.description.suffix)
    return reading_from(kept, overrides)


def _rows(
    model: SavedModel,
    file: File,
    reading: ReadOptions,
    leftovers: ReadReport,
    labelled: bool,
    also: Sequence[Column] = (),
) -> Iterator[tuple[Source, Record, list[object]]]:
    for source in find_sources([os.fspath(file)]):
        for record, cells in read_records([source], model.task, reading, leftovers, labelled, also):
            if not (leftovers.bad_count and reading.bad_rows == "error"):  # read on only to list the rest
                yield source, record, cells
    leftovers.refuse_bad_rows(reading, can_skip=labelled)
