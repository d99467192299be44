"""From files to a task's records, accounting for every row that is not one."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raytrain.config.data import RULES, ReadOptions
from raytrain.data.io.adjudication import Adjudication
from raytrain.data.io.collection import read_judgements
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, check_formats, read_rows
from raytrain.data.io.normalize import interpreted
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
    """The rows that did not become records. The first few of each kind are listed by file and line."""

    bad_count: int = 0
    bad: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mended: dict[str, int] = field(default_factory=dict)
    """How many records had each fault that could be put right."""
    findings: list[str] = field(default_factory=list)
    """What became of annotators' work, and how well they agree."""

    @property
    def repairs(self) -> list[str]:
        """Each way in which the records differ from the rows as they stand in the files."""
        mended = [f"Mended in {count:,} record{'s' * (count > 1)}: {fault}." for fault, count in self.mended.items()]
        return self.findings + mended

    def add(self, row: Row) -> None:
        self.bad_count += row.problem is not None
        listing = self.bad if row.problem else self.notes
        if len(listing) < ROWS_LISTED:
            listing.append(f"{row.where}: {row.problem or row.note}")

    def take_in(self, other: "ReadReport") -> None:
        self.bad_count += other.bad_count
        self.bad, self.notes = (self.bad + other.bad)[:ROWS_LISTED], (self.notes + other.notes)[:ROWS_LISTED]

    def refuse_bad_rows(self, reading: ReadOptions, can_skip: bool = True) -> None:
        if self.bad_count and reading.bad_rows == "error":
            count = f"{'At least ' * (self.bad_count >= _GIVE_UP_AFTER)}{self.bad_count:,}"
            advice = "\nMend the data, or set data.bad_rows: skip to leave such rows out." * can_skip
            raise InputError(f"{count} bad row{'s' * (self.bad_count > 1)}:{self.listing()}{advice}")

    def listing(self) -> str:
        # When every row has the same fault, the fault is in the job and three rows show it.
        reasons = {line.rpartition(": ")[2] for line in self.bad}
        shown = self.bad[:3] if len(reasons) == 1 and self.bad_count > ROWS_LISTED else self.bad
        rest = [f"and {self.bad_count - len(shown):,} more"] if self.bad_count > len(shown) else []
        return "".join(f"\n  {line}" for line in shown + rest)


class PlainText:
    """A `Parser` of documents."""

    rules: int = RULES

    def default_format(self, suffix: str) -> str | None:
        return FORMAT_OF_SUFFIX.get(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        """The columns to read, by the names that `parse` will find them under. The text comes first."""
        return {"text": Column.named("data.text", reading.text, "text")}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        """Raise `BadRow` to reject a row."""
        return Record(as_text(cells["text"], required=labelled))


def read_records(
    sources: Sequence[Source],
    task: Parser,
    reading: ReadOptions,
    leftovers: ReadReport,
    labelled: bool = True,
    also: Sequence[Column] = (),
) -> Iterator[tuple[Record, list[object]]]:
    """Each good row as a record, with the cells of the columns in `also`."""
    check_formats(reading)
    for columns, rows in _tables(sources, task, reading, leftovers, labelled, also):
        for row in rows:
            if row.problem or row.note:
                leftovers.add(row)
            else:
                try:
                    cells = {role: _cell(row, column) for role, column in columns.items()}
                    record = task.parse(cells, labelled)
                    if record.mended:
                        leftovers.mended[record.mended] = leftovers.mended.get(record.mended, 0) + 1
                    yield record, [_cell(row, column) for column in also]
                except BadRow as reason:
                    leftovers.add(Row(row.where, problem=str(reason)))
            if leftovers.bad_count >= _GIVE_UP_AFTER:
                leftovers.refuse_bad_rows(reading, can_skip=labelled)


def _tables(
    sources: Sequence[Source],
    task: Parser,
    reading: ReadOptions,
    leftovers: ReadReport,
    labelled: bool,
    also: Sequence[Column],
) -> Iterator[tuple[dict[str, Column], Iterator[Row]]]:
    """The rows of each file. Annotated rows come last, since a text's annotators may each have a file."""
    for is_ours, run in itertools.groupby(sources, key=lambda source: source.is_ours):
        own = (ReadOptions() if is_ours else reading).model_copy(update={"rules": task.rules})
        columns, schema = task.columns(own, labelled), _schema_of(task, own, labelled)
        wanted = [*columns.values(), *also]
        with closing(Adjudication(schema, own)) as adjudication:
            for source in run:
                if own.collection:
                    rows = read_judgements(source, own, wanted)
                else:
                    rows = read_rows(source, task.default_format(source.suffix), own, wanted, schema)
                yield columns, interpreted(adjudication.taking_from(rows, source.name), columns, own)
            yield columns, interpreted(adjudication.rows(), columns, own)
            leftovers.findings += adjudication.findings()


def _schema_of(task: Parser, reading: ReadOptions, labelled: bool) -> TaskSchema:
    """The kind of answer that a task takes shows in the columns that it reads when the job names none."""
    unnamed = reading.model_copy(update={"label": None, "target": None})
    usual, inputs = task.columns(unnamed, True), task.columns(reading, False)
    if usual.keys() <= inputs.keys():
        return TEXT_ONLY
    names = {name for column in usual.values() for name in column.names}
    answers = [column for role, column in task.columns(reading, labelled).items() if role not in inputs]
    kinds = [kind for name, kind in _KIND_OF_COLUMN.items() if name in names]
    return TaskSchema(
        kinds[0] if kinds else "label", tuple(inputs.values()), tuple(answers), bool(reading.label or reading.target)
    )


def in_chunks(records: Iterable[Record], most_records: int, most_characters: int) -> Iterator[list[Record]]:
    """Runs of records that are small enough to hold in memory with their tokens."""
    chunk: list[Record] = []
    characters = 0
    for record in records:
        chunk.append(record)
        characters += len(record.text) + len(record.pair or "")
        if len(chunk) >= most_records or characters >= most_characters:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def ahead(encode: Callable[[Sequence[Record]], T], chunks: Iterable[list[Record]]) -> Iterator[T]:
    """The tokenizer spreads a chunk over all cores; meanwhile this thread reads the next and writes the last."""
    with ThreadPoolExecutor(1) as pool:
        running = None
        for chunk in chunks:
            running, finished = pool.submit(encode, chunk), running
            if finished:
                yield finished.result()
        if running:
            yield running.result()


def _cell(row: Row, column: Column) -> object:
    value = column.find(row.cells)
    # A key that is there with no value is an empty cell, which is for the task to judge.
    if value is None and column.required and column.find(dict.fromkeys(row.cells, "")) is None:
        raise BadRow(column.absent_from(row.cells))
    return value


def sample_evenly(items: Iterable[Any], count: int) -> list[Any]:
    """In one pass, and the same each time."""
    sample, draws = [], random.Random(0)
    for seen, item in enumerate(items):
        if seen < count:
            sample.append(item)
        elif (place := draws.randrange(seen + 1)) < count:
            sample[place] = item
    return sample
