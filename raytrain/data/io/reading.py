"""Reading files as a task's records, and accounting for every row that does not become one."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raytrain.config.data import RULES, ReadOptions
from raytrain.data.io.adjudication import Adjudicator
from raytrain.data.io.collection import read_judgements
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, check_formats, read_rows
from raytrain.data.io.normalize import normalize_rows
from raytrain.data.io.sources import Source
from raytrain.data.records import TEXT_ONLY, AnswerKind, BadRow, Column, Parser, Record, Row, TaskSchema, as_text
from raytrain.errors import InputError

ROWS_LISTED = 20
_GIVE_UP_AFTER = 1000
_KIND_OF_COLUMN: dict[str, AnswerKind] = {
    "relations": "relations",
    "entities": "entities",
    "labels": "labels",
    "score": "number",
}

T = TypeVar("T")


@dataclass
class ReadReport:
    """What happened to the rows that did not simply become records. Its fields are stored with prepared data."""

    bad_count: int = 0
    bad: list[str] = field(default_factory=list)
    """The first few bad rows, each with its file, its line and its problem."""
    notes: list[str] = field(default_factory=list)
    """The first few rows that were not data, such as titles and totals."""
    mended: dict[str, int] = field(default_factory=dict)
    """How many records had each fault that could be repaired."""
    findings: list[str] = field(default_factory=list)
    """What became of annotators' work, and how well they agree."""

    @property
    def repairs(self) -> list[str]:
        """A sentence for each way in which the records differ from the rows as they stand in the files."""
        sentences = list(self.findings)
        for fault, count in self.mended.items():
            noun = "records" if count > 1 else "record"
            sentences.append(f"Mended in {count:,} {noun}: {fault}.")
        return sentences

    def add(self, row: Row) -> None:
        """Count a row that has a problem or a note."""
        if row.problem is not None:
            self.bad_count += 1
        lines = self.bad if row.problem else self.notes
        if len(lines) < ROWS_LISTED:
            lines.append(f"{row.where}: {row.problem or row.note}")

    def merge(self, other: "ReadReport") -> None:
        """Add another report's bad rows and notes to this one."""
        self.bad_count += other.bad_count
        self.bad = (self.bad + other.bad)[:ROWS_LISTED]
        self.notes = (self.notes + other.notes)[:ROWS_LISTED]

    def refuse_bad_rows(self, reading: ReadOptions, can_skip: bool = True) -> None:
        """Raise an `InputError` that lists the bad rows, if there are any and the job does not skip them."""
        if not self.bad_count or reading.bad_rows != "error":
            return
        noun = "rows" if self.bad_count > 1 else "row"
        message = f"{self.bad_count:,} bad {noun}:{self.listing()}"
        if self.bad_count >= _GIVE_UP_AFTER:
            message = f"At least {message}"
        if can_skip:
            message += "\nMend the data, or set data.bad_rows: skip to leave such rows out."
        raise InputError(message)

    def listing(self) -> str:
        """Return the bad rows as indented lines, to follow a colon in a message."""
        # When every row has the same fault, the fault is in the job and three rows show it.
        reasons = {line.rpartition(": ")[2] for line in self.bad}
        shown = self.bad[:3] if len(reasons) == 1 and self.bad_count > ROWS_LISTED else self.bad
        rest = [f"and {self.bad_count - len(shown):,} more"] if self.bad_count > len(shown) else []
        return "".join(f"\n  {line}" for line in shown + rest)


class PlainText:
    """A `Parser` whose records are texts with no answers. It reads corpora, and every task starts from it."""

    data_rules: int = RULES

    def default_format(self, suffix: str) -> str | None:
        """Return the format of a file with this extension, or None if the extension does not tell."""
        return FORMAT_OF_SUFFIX.get(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        """Return the columns to read, by the names that `parse` will find them under. The text comes first."""
        return {"text": Column.named("data.text", reading.text, "text")}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        """Return the record for a row's cells, or raise `BadRow` to reject the row."""
        return Record(as_text(cells["text"], required=labelled))


def read_records(
    sources: Sequence[Source],
    task: Parser,
    reading: ReadOptions,
    report: ReadReport,
    labelled: bool = True,
    also: Sequence[Column] = (),
) -> Iterator[tuple[Record, list[object]]]:
    """Yield each good row as a record, with its cells in the columns `also`. Other rows go into `report`."""
    check_formats(reading)
    for columns, rows in _row_streams(sources, task, reading, report, labelled, also):
        for row in rows:
            if row.problem or row.note:
                report.add(row)
            else:
                try:
                    cells = {role: _cell(row, column) for role, column in columns.items()}
                    record = task.parse(cells, labelled)
                    if record.mended:
                        report.mended[record.mended] = report.mended.get(record.mended, 0) + 1
                    yield record, [_cell(row, column) for column in also]
                except BadRow as reason:
                    report.add(Row(row.where, problem=str(reason)))
            if report.bad_count >= _GIVE_UP_AFTER:
                report.refuse_bad_rows(reading, can_skip=labelled)


def _row_streams(
    sources: Sequence[Source],
    task: Parser,
    reading: ReadOptions,
    report: ReadReport,
    labelled: bool,
    also: Sequence[Column],
) -> Iterator[tuple[dict[str, Column], Iterator[Row]]]:
    """Yield the columns and the rows of each file.

    Annotated rows come last, since each of a text's annotators may have a file of their own.
    """
    for is_stage_output, group in itertools.groupby(sources, key=lambda source: source.is_stage_output):
        file_reading = (ReadOptions() if is_stage_output else reading).model_copy(update={"rules": task.data_rules})
        columns = task.columns(file_reading, labelled)
        schema = _schema_of(task, file_reading, labelled)
        wanted = [*columns.values(), *also]
        with closing(Adjudicator(schema, file_reading)) as adjudicator:
            for source in group:
                if file_reading.collection:
                    rows = read_judgements(source, file_reading, wanted)
                else:
                    rows = read_rows(source, task.default_format(source.suffix), file_reading, wanted, schema)
                yield columns, normalize_rows(adjudicator.collect(rows, source.name), columns, file_reading)
            yield columns, normalize_rows(adjudicator.rows(), columns, file_reading)
            report.findings += adjudicator.findings()


def _schema_of(task: Parser, reading: ReadOptions, labelled: bool) -> TaskSchema:
    """Work out the kind of answer that a task learns, from the columns that it reads when the job names none."""
    defaults = task.columns(reading.model_copy(update={"label": None, "target": None}), True)
    inputs = task.columns(reading, False)
    if defaults.keys() <= inputs.keys():
        return TEXT_ONLY
    names = {name for column in defaults.values() for name in column.names}
    kinds = [kind for name, kind in _KIND_OF_COLUMN.items() if name in names]
    return TaskSchema(
        kind=kinds[0] if kinds else "label",
        inputs=tuple(inputs.values()),
        answers=tuple(column for role, column in task.columns(reading, labelled).items() if role not in inputs),
        is_named=bool(reading.label or reading.target),
    )


def in_chunks(records: Iterable[Record], max_records: int, max_characters: int) -> Iterator[list[Record]]:
    """Group records into lists that are small enough to hold in memory with their tokens."""
    chunk: list[Record] = []
    characters = 0
    for record in records:
        chunk.append(record)
        characters += len(record.text) + len(record.pair or "")
        if len(chunk) >= max_records or characters >= max_characters:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def encode_in_background(encode: Callable[[Sequence[Record]], T], chunks: Iterable[list[Record]]) -> Iterator[T]:
    """Yield `encode(chunk)` for each chunk, working one chunk ahead in another thread.

    The tokenizer spreads a chunk over all cores, while this thread reads the next chunk and writes the last.
    """
    with ThreadPoolExecutor(1) as pool:
        running = None
        for chunk in chunks:
            previous = running
            running = pool.submit(encode, chunk)
            if previous:
                yield previous.result()
        if running:
            yield running.result()


def _cell(row: Row, column: Column) -> object:
    value = column.find(row.cells)
    # A key that is there with no value is an empty cell, which is for the task to judge.
    if value is None and column.required and column.find(dict.fromkeys(row.cells, "")) is None:
        raise BadRow(column.absent_from(row.cells))
    return value


def sample_evenly(items: Iterable[Any], count: int) -> list[Any]:
    """Draw up to `count` items in one pass, by reservoir sampling. The same items give the same sample."""
    sample = []
    rng = random.Random(0)
    for seen, item in enumerate(items):
        if seen < count:
            sample.append(item)
            continue
        index = rng.randrange(seen + 1)
        if index < count:
            sample[index] = item
    return sample
