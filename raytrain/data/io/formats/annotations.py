"""What the exports of all annotation tools are read into: a text, and each annotator's work on it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raytrain.data.records import Row, TaskSchema
from raytrain.data.tags import Span

Status = Literal["approved", "done", "blank", "cancelled", "rejected", "ignored"]
"""What became of an annotation. Approved work overrules the rest.

Blank work may never have been looked at, so any other work overrules it.
"""


JUDGED_ANSWERS = "answers"
"""The field of a question-answer pair that was accepted or rejected whole, whichever part of it a task learns."""


class AnnotatedEntity(NamedTuple):
    """A stretch of characters that an annotator marked."""

    start: int
    end: int
    label: str
    field: str
    """This is the name of the export's field that holds the entity."""
    text: str | None = None
    concept: str | None = None
    id: str | None = None

    @property
    def span(self) -> Span:
        return self.start, self.end, self.label

    def as_cell(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None and name != "field"}


class Relation(NamedTuple):
    """A relation between two entities, by their indices, or between two concepts if it holds for the whole text."""

    head: int | str
    tail: int | str
    label: str

    def as_cell(self) -> dict[str, Any]:
        if isinstance(self.head, str):
            return {"head_concept": self.head, "tail_concept": self.tail, "label": self.label}
        return self._asdict()


@dataclass
class Annotation:
    """One annotator's work on one text."""

    annotator: str | None = None
    status: Status = "done"
    time: str = ""
    """Later work sorts later. Where it is empty or equal, the order of the files decides."""
    choices: dict[str, list[str]] = field(default_factory=dict)
    """The labels that were given to the whole text, by the name of the field."""
    entities: list[AnnotatedEntity] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    question: str | None = None
    """If the annotator only said yes or no, this names the suggestion, which is in `choices` or `entities`."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why the work cannot be used for `entities`, for `relations`, or with the spans of all fields `mixed`."""
    remarks: list[tuple[str, str]] = field(default_factory=list)
    """Each is `entities` or `relations`, and a finding about those to count, worded to stand before a count."""

    @property
    def is_usable(self) -> bool:
        return self.status in ("approved", "done", "blank")

    def add_relation(self, head: str, tail: str, label: str, ids: Mapping[str, int]) -> None:
        """Add a relation between two entities by their ids. `ids` maps each id to the entity's index."""
        if head in ids and tail in ids:
            self.relations.append(Relation(ids[head], ids[tail], label))
        else:
            self.faults["relations"] = "a relation refers to an entity that is not there"


@dataclass(frozen=True)
class Annotated(Row):
    """A row of an export, with all the work that was done on its text."""

    annotations: Sequence[Annotation] = ()
    identity: str | None = None
    """Rows that have the same identity and the same text are one text, annotated more than once."""
    fault: str | None = None
    """Why the annotations could not be read. A text that is to be answered does not need them."""

    def without_answer(self, schema: TaskSchema) -> Row:
        """Return the row for a model to answer. A model that relates or links entities is given them."""
        reads_entities = schema.kind == "relations" or any("entities" in column.names for column in schema.inputs)
        if self.fault or not reads_entities:
            return Row(self.where, self.cells)
        usable = [annotation.entities for annotation in self.annotations if annotation.is_usable]
        return Row(self.where, with_spans(self.cells, usable[-1] if usable else [], [], schema))


def with_spans(
    cells: Mapping[str, Any], entities: Iterable[AnnotatedEntity], relations: Iterable[Relation], schema: TaskSchema
) -> dict[str, Any]:
    """Return the cells with `entities` and `relations` added, under every name by which the task looks for them."""
    added = {
        "entities": [entity.as_cell() for entity in entities],
        "relations": [relation.as_cell() for relation in relations],
    }
    # A task looks first for names such as `tags`, which here would be somebody's metadata.
    columns = (*schema.inputs, *schema.answers)
    preferred = {column.names[0]: added[name] for column in columns for name in added if name in column.names}
    return {**cells, **added, **preferred}
