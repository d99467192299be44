"""Reading a file as the items of a project: plain texts, an audit's findings, or question-answer pairs."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast, get_args

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, read_rows
from raytrain.data.io.formats.label_page import ITEM
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.records import Column, Record, fold
from raytrain.data.splits import record_hash
from raytrain.errors import InputError
from raytrain.inference.output import Answer
from raytrain.labelling.project import ANSWER, Item, Kind, Value
from raytrain.tasks import task_class
from raytrain.tasks.core.task import Task

MAX_ITEMS = 50_000
MAX_FINDINGS = 100_000
MAX_CHARACTERS = 20_000

_OF_A_FINDING = ("text", "text_pair", "label", "predicted", "doubt", "score", "judge", "record", "task")
_OF_AN_ANSWER = [
    "text",
    "text_pair",
    "label",
    "labels",
    "entities",
    "question",
    "context",
    "answers",
    "annotator",
    "status",
    "time",
    "tokens",
    "words",
    "tags",
    "spans",
]


@dataclasses.dataclass(frozen=True)
class Pool:
    """A file, glob or folder to label, and what its first record shows that it is."""

    name: str
    sources: list[Source]
    reading: ReadOptions
    first: dict[str, Any]
    """The cells of its first record, by their names without case."""
    columns: list[str]

    @classmethod
    def open(cls, name: str, reading: ReadOptions) -> "Pool":
        sources = find_sources([name])
        source = sources[0]
        cells: Mapping[str, Any] = {}
        if FORMAT_OF_SUFFIX.get(source.suffix) in ("json", "jsonl", "parquet", "csv", "tsv") and not reading.format:
            default = "squad" if source.suffix == ".json" else FORMAT_OF_SUFFIX[source.suffix]
            text = Column.named("data.text", reading.text, "text", "question", "tokens", "words")
            rows = read_rows(source, default, reading, [text])
            cells = next((row.cells for row in rows if row.cells), {})
        return cls(name, sources, reading, {fold(name): cell for name, cell in cells.items()}, list(cells))

    @property
    def is_review(self) -> bool:
        return {"doubt", "judge", "predicted"} <= self.first.keys() and self.first.get("task") in get_args(Kind)

    @property
    def was_chosen(self) -> bool:
        """Whether `suggest` wrote it. If so, no part of it is a random sample of anything."""
        return {"uncertainty", "predicted"} <= self.first.keys()

    @property
    def task(self) -> Kind | None:
        """The task that the file itself implies."""
        if self.is_review:
            return cast(Kind, self.first["task"])
        return "question_answering" if {"question", "context"} <= self.first.keys() else None

    def items(self, kind: Kind, keep: Sequence[str], report: ReadReport) -> list[Item]:
        """Return the items in the file's order. Outside a review, a text that is blank or repeated is left out."""
        if self.is_review:
            if self.sources[0].suffix in (".csv", ".tsv", ".tab"):
                raise InputError("A spreadsheet may have changed the texts. To review findings, write them as .jsonl.")
            keep = [name for name in self.columns if name not in _OF_A_FINDING]
        elif kind == "question_answering" and "title" in self.first:  # by which pairs are split
            keep = list(dict.fromkeys([*keep, "title"]))
        most = MAX_FINDINGS if self.is_review else MAX_ITEMS
        items = list(itertools.islice(self._items(kind, keep, report), most + 1))
        if len(items) > most:
            raise InputError(f"{self.name} has over {most:,} texts, which is the limit. `raytrain suggest` picks some.")
        if not items:
            raise InputError(f"{self.name} has no text to label.")
        return items

    def _items(self, kind: Kind, keep: Sequence[str], report: ReadReport) -> Iterator[Item]:
        task = _parser_for(kind)
        is_pair = kind == "question_answering"
        also = [Column("--keep", (name,)) for name in keep] + [Column("", ("predicted",), required=False)]
        names = [f"input_{name}" if fold(name) in (*_OF_AN_ANSWER, ITEM) else name for name in keep]
        seen = set()
        for number, (record, (*kept, predicted)) in enumerate(self._records(task, is_pair, also, report), 1):
            if len(record.text) + len(record.pair or "") > MAX_CHARACTERS:
                raise InputError(
                    f"Text {number:,} of {self.name} has over {MAX_CHARACTERS:,} characters, which is the limit for "
                    "one page. Cut long documents into paragraphs, for example with data.unit=paragraph."
                )
            item = Item(record.text, record.pair, cells=dict(zip(names, kept, strict=True)))
            if self.is_review:
                judged = task.parse({"text": record.text, "answer": predicted}, labelled=True)
                yield dataclasses.replace(item, given=record.answer, suggestion=judged.answer)
            elif record.text.strip() and record_hash(record) not in seen:
                seen.add(record_hash(record))
                if not is_pair:
                    yield item
                elif record.answer["span"]:
                    yield dataclasses.replace(item, given=[[*record.answer["span"], ANSWER]])

    def _records(
        self, task: Task, is_pair: bool, also: list[Column], report: ReadReport
    ) -> Iterator[tuple[Record, list[object]]]:
        reading = self.reading
        if "text_pair" in self.first and (self.is_review or self.was_chosen):
            reading = reading.model_copy(update={"text_pair": "text_pair"})
        for source in self.sources:
            usual = FORMAT_OF_SUFFIX.get(source.suffix)
            is_raw = usual in ("text", "tsv") and task.default_format(source.suffix) == "conll" and not reading.format
            own = reading.model_copy(update={"format": usual}) if is_raw else reading
            yield from read_records([source], task, own, report, is_pair or self.is_review, also)
        report.refuse_bad_rows(reading)


def value_of(prediction: Answer) -> Value:
    """Return a model's prediction in the form of an answer."""
    if "entities" in prediction:
        return sorted([each["start"], each["end"], each["label"]] for each in prediction["entities"])
    return sorted(prediction["labels"]) if "labels" in prediction else prediction["label"]


def _parser_for(kind: Kind) -> Task:
    """Return the task that would read the answers. Parsing needs no tokenizer."""
    cls = task_class(kind)
    return cls(cast(Any, None), cls.Options())
