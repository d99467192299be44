"""What the exports of all annotation tools are read into: a text, and each annotator's work on it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raytrain.data.records import Row, TaskSchema

Status = Literal["approved", "done", "blank", "cancelled", "rejected", "ignored"]
"""Approved work overrules the rest. Blank work may never have been looked at, so any other work overrules it."""


class AnnotatedEntity(NamedTuple):
    start: int
    end: int
    label: str
    field: str
    """The name under which the export has it."""
    text: str | None = None
    concept: str | None = None
    id: str | None = None

    def as_cell(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None and name != "field"}


class Relation(NamedTuple):
    """Between two places in the list of entities or, if it holds for the whole text, between two concepts."""

    head: int | str
    tail: int | str
    label: str

    def as_cell(self) -> dict[str, Any]:
        if isinstance(self.head, str):
            return {"head_concept": self.head, "tail_concept": self.tail, "label": self.label}
        return self._asdict()


@dataclass
class Annotation:
    annotator: str | None = None
    status: Status = "done"
    time: str = ""
    """Later work sorts later. Where it is empty or equal, the order of the files decides."""
    choices: dict[str, list[str]] = field(default_factory=dict)
    """What was said of the whole text, by the name of the field."""
    entities: list[AnnotatedEntity] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    question: str | None = None
    """Set if the annotator only said yes or no to a suggestion, which is then in `choices` or `entities`."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why its `entities` or its `relations` cannot be used."""
    remarks: list[tuple[str, str]] = field(default_factory=list)
    """What to count about its `entities` or its `relations`, worded to follow a colon."""

    @property
    def is_usable(self) -> bool:
        return self.status in ("approved", "done", "blank")

    def relate(self, head: str, tail: str, label: str, ids: Mapping[str, int]) -> None:
        if head in ids and tail in ids:
            self.relations.append(Relation(ids[head], ids[tail], label))
        else:
            self.faults["relations"] = "a relation refers to an entity that is not there"


@dataclass(frozen=True)
class Annotated(Row):
    annotations: Sequence[Annotation] = ()
    identity: str | None = None
    """Rows that have the same identity and the same text are one text, annotated more than once."""
    fault: str | None = None
    """Why the annotations could not be read. A text that is to be answered does not need them."""

    def unjudged(self, schema: TaskSchema) -> Row:
        """The row for a model to answer. One that finds relations needs the entities."""
        if schema.kind != "relations" or self.fault:
            return Row(self.where, self.cells)
        usable = [annotation.entities for annotation in self.annotations if annotation.is_usable]
        return Row(self.where, with_spans(self.cells, usable[-1] if usable else [], [], schema))


def with_spans(
    cells: Mapping[str, Any], entities: Iterable[AnnotatedEntity], relations: Iterable[Relation], schema: TaskSchema
) -> dict[str, Any]:
    found = {
        "entities": [entity.as_cell() for entity in entities],
        "relations": [relation.as_cell() for relation in relations],
    }
    # A task looks first for names such as `tags`, which here would be somebody's metadata.
    columns = (*schema.inputs, *schema.answers)
    first = {column.names[0]: found[name] for column in columns for name in found if name in column.names}
    return {**cells, **found, **first}
