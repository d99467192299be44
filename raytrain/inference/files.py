"""Reading a file for a trained model to answer or to be scored on."""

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
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.records import Column, Record
from raytrain.errors import InputError
from raytrain.inference.metadata import is_about_the_model
from raytrain.inference.output import Answer, File, MakeEntry, plain_entry
from raytrain.inference.saved_model import SavedModel

Predictor = Callable[[Iterator[list[Record]]], Iterable[list[Answer]]]
"""A predictor takes chunks of records as it needs them, and yields their answers in the same order."""

_FILE_COLUMN = Column("--keep", ("file",), required=False)


def split_overrides(overrides: Overrides) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the overrides that change how a model is used, and those that change how a file is read."""
    changes = parse_overrides(overrides)
    of_model = {key: value for key, value in changes.items() if is_about_the_model(key)}
    of_reading = {key: value for key, value in changes.items() if key not in of_model}
    return of_model, of_reading


def read_options_from(stored: dict[str, Any], overrides: Overrides) -> ReadOptions:
    """Return the stored read options with the overrides applied. One that is about the model is refused."""
    of_model, changes = split_overrides(overrides)
    if of_model:
        key = next(iter(of_model))
        raise InputError(f"{key} is about the model, and only keys that say how to read a file fit here.")
    changes = {key.removeprefix("data."): value for key, value in changes.items()}
    if "label" in changes:  # its other name would count first
        stored.pop("target", None)
    change(stored, changes)
    return validate(ReadOptions, stored, "Override", "data.")


def labelled_records(model: SavedModel, file: File, overrides: Overrides, report: ReadReport) -> Iterator[Record]:
    """Yield a file's labelled records, and then the passages of the collection if the options name one."""
    reading = _read_options(model, file, overrides)
    yield from (record for _, record, _ in _rows(model, file, reading, report, labelled=True))
    yield from passages_of(reading)


def records_with_cells(
    model: SavedModel, file: File, overrides: Overrides, columns: Sequence[str], report: ReadReport, labelled: bool
) -> Iterator[tuple[Record, Answer]]:
    """Yield each record of a file with its cells in these columns and, if it was found in a folder, its `file`."""
    reading = _read_options(model, file, overrides)
    also = [_FILE_COLUMN, *(Column("--keep", (name,)) for name in columns)]
    for source, record, (file_cell, *cells) in _rows(model, file, reading, report, labelled, also):
        origin = {"file": file_cell or source.within} if source.listed else {}
        yield record, origin | dict(zip(columns, cells, strict=True))


def texts_in(model: SavedModel, file: File) -> Iterator[Record]:
    """Yield the texts of a file that has the model's own columns or else the usual ones, as raytrain's outputs do."""
    try:
        return iter([record for record, _ in records_with_cells(model, file, (), (), ReadReport(), labelled=False)])
    except InputError:
        usual = ReadOptions(text_pair="text_pair" if model.metadata.reading.text_pair else None)
        return (record for _, record, _ in _rows(model, file, usual, ReadReport(), labelled=False))


def answer_file(
    model: SavedModel,
    file: File,
    overrides: Overrides,
    keep: Sequence[str],
    predictor: Predictor,
    make_entry: MakeEntry = plain_entry,
) -> Iterator[Answer]:
    """Yield an entry for each record of a file, with its cells in the columns `keep`.

    A record that was found in a folder or by a glob also keeps its `file`.
    """
    names = [keep] if isinstance(keep, str) else keep
    if _read_options(model, file, overrides).bad_rows == "skip":
        raise InputError("predict answers every row, so that lines match up; it cannot skip bad ones.")
    waiting: deque[tuple[Record, Answer]] = deque()

    def records() -> Iterator[Record]:
        for record, kept in records_with_cells(model, file, overrides, names, ReadReport(), labelled=False):
            waiting.append((record, kept))
            yield record

    for answers in predictor(in_chunks(records(), *EVALUATION_CHUNK)):
        for answer in answers:
            record, kept = waiting.popleft()
            yield make_entry(record, kept, answer)


def _read_options(model: SavedModel, file: File, overrides: Overrides) -> ReadOptions:
    stored = model.metadata.reading.carried_over(suffix_of(os.fspath(file)) == model.metadata.suffix)
    return read_options_from(stored, overrides)


def _rows(
    model: SavedModel,
    file: File,
    reading: ReadOptions,
    report: ReadReport,
    labelled: bool,
    also: Sequence[Column] = (),
) -> Iterator[tuple[Source, Record, list[object]]]:
    for source in find_sources([os.fspath(file)]):
        for record, cells in read_records([source], model.task, reading, report, labelled, also):
            if not (report.bad_count and reading.bad_rows == "error"):  # read on only to list the rest
                yield source, record, cells
    report.refuse_bad_rows(reading, can_skip=labelled)
