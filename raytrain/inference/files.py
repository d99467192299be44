"""A file for a trained model to read, and the file of its answers."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raytrain.config.data import Reading
from raytrain.config.overrides import Overrides, change, parse_overrides
from raytrain.config.validation import validate
from raytrain.data.collection import passages_of
from raytrain.data.encoding import EVALUATION_CHUNK
from raytrain.data.reading import Leftovers, in_chunks, read_records
from raytrain.data.records import Column, Record
from raytrain.data.sources import find_sources, suffix_of
from raytrain.errors import InputError
from raytrain.inference.folder import is_about_use
from raytrain.inference.trained import Trained
from raytrain.storage import locate
from raytrain.storage.local import naming_failures, replacing
from raytrain.storage.location import without_nan

File = str | os.PathLike[str]
Answer = dict[str, Any]
Answering = Callable[[Iterator[list[Record]]], Iterable[list[Answer]]]
"""Takes chunks of records as it needs them, and gives their answers in the same order."""


def use_and_reading(overrides: Overrides) -> tuple[dict[str, Any], dict[str, Any]]:
    changes = parse_overrides(overrides)
    use = {key: value for key, value in changes.items() if is_about_use(key)}
    return use, {key: value for key, value in changes.items() if key not in use}


def reading_from(kept: dict[str, Any], overrides: Overrides) -> Reading:
    use, changes = use_and_reading(overrides)
    for key in use:
        raise InputError(f"{key} is about the model, and only keys that say how to read a file fit here.")
    changes = {key.removeprefix("data."): value for key, value in changes.items()}
    if "label" in changes:  # its other name would count first
        kept.pop("target", None)
    change(kept, changes)
    return validate(Reading, kept, "Override", "data.")


def labelled_records(model: Trained, file: File, overrides: Overrides, leftovers: Leftovers) -> Iterator[Record]:
    """A collection's passages come after them."""
    reading = _reading(model, file, overrides)
    yield from (record for record, _ in _rows(model, file, reading, leftovers, labelled=True))
    yield from passages_of(reading)


def answer_file(
    model: Trained, file: File, overrides: Overrides, keep: Sequence[str], answering: Answering
) -> Iterator[Answer]:
    reading, names = _reading(model, file, overrides), [keep] if isinstance(keep, str) else keep
    if reading.bad_rows == "skip":
        raise InputError("predict answers every row, so that lines match up; it cannot skip bad ones.")
    waiting: deque[list[object]] = deque()

    def records() -> Iterator[Record]:
        also = [Column("--keep", (name,)) for name in names]
        for record, cells in _rows(model, file, reading, Leftovers(), labelled=False, also=also):
            waiting.append(cells)
            yield record

    for answers in answering(in_chunks(records(), *EVALUATION_CHUNK)):
        for answer in answers:
            kept = zip(names, waiting.popleft(), strict=True)
            yield {f"input_{name}" if name in answer else name: cell for name, cell in kept} | answer


def as_line(answer: Answer) -> str:
    line = json.dumps(without_nan(answer), ensure_ascii=False)
    return line.encode(errors="backslashreplace").decode()  # a kept cell may hold half of a surrogate pair


def write_answers(answers: Iterable[Answer], file: File, output: File) -> int:
    target = locate(output)
    if target.path is None:
        raise InputError(f"The output must be a local file, not {target}.")
    if target.path.is_dir() or (target.path.exists() and Path(file).exists() and target.path.samefile(file)):
        raise InputError(f"The output {target} is a folder, or is the input itself. Name a new file.")
    count = 0
    with naming_failures("write", target.path), replacing(target.path) as draft, draft.open("wb") as lines:
        for answer in answers:
            lines.write(as_line(answer).encode() + b"\n")
            count += 1
    return count


def _reading(model: Trained, file: File, overrides: Overrides) -> Reading:
    kept = model.description.reading.carried_over(suffix_of(os.fspath(file)) == model.description.suffix)
    return reading_from(kept, overrides)


def _rows(
    model: Trained, file: File, reading: Reading, leftovers: Leftovers, labelled: bool, also: Sequence[Column] = ()
) -> Iterator[tuple[Record, list[object]]]:
    for row in read_records(find_sources([os.fspath(file)]), model.task, reading, leftovers, labelled, also):
        if not (leftovers.bad_count and reading.bad_rows == "error"):  # read on only to list the rest
            yield row
    leftovers.refuse_bad_rows(reading, can_skip=labelled)
