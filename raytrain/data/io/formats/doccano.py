"""doccano's JSON Lines: today's, with a file for each annotator, and that of its first versions."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation
from raytrain.data.io.formats.exports import read_export
from raytrain.data.io.formats.registry import AnnotationTool, Format
from raytrain.data.records import Row, TaskSchema

_ANNOTATION_KEYS = ("label", "labels", "entities", "cats", "annotations")
_DOCCANO_ONLY_KEYS = {"Comments", "annotation_approver"}


class _Mark(BaseModel):
    """A label of the whole text or, if it has offsets, of a span."""

    label: str
    start: int | None = Field(default=None, validation_alias=AliasChoices("start_offset", "start"))
    end: int | None = Field(default=None, validation_alias=AliasChoices("end_offset", "end"))
    text: str | None = None
    id: str | None = None
    user: str | None = None


class _Relation(BaseModel):
    from_id: str
    to_id: str
    type: str


_MARKS = TypeAdapter(list[str | tuple[int, int, str] | _Mark])
_RELATIONS = TypeAdapter(list[_Relation])


def _is_export(head: Sequence[Mapping[str, Any]], schema: TaskSchema) -> bool:
    return schema.kind != "text" and any(_is_doccano_record(item, schema) for item in head)


def _is_doccano_record(item: Mapping[str, Any], schema: TaskSchema) -> bool:
    first_items = {name: item[name][0] for name in _ANNOTATION_KEYS if isinstance(item.get(name), list) and item[name]}
    lists = {name for name in _ANNOTATION_KEYS if isinstance(item.get(name), list)}
    if not lists or isinstance(schema.inputs[0].find(item), list):
        return False
    if item.keys() & _DOCCANO_ONLY_KEYS or {"cats", "entities"} <= lists:
        return True
    marks = [mark for mark in first_items.values() if isinstance(mark, dict) and "label" in mark]
    if any(mark.keys() & {"start_offset", "user"} for mark in marks):
        return True
    if schema.kind == "entities":  # spaCy's users write such lists under `entities`, and count characters
        return any(isinstance(first_items.get(name), list) for name in ("label", "labels"))
    is_default = all(column.names == ("label",) for column in schema.answers)
    return isinstance(first_items.get("label"), str) and ({"id", "data"} <= item.keys() or is_default)


def _cells_of(item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]:
    """Some versions call the text `data`."""
    return ({"text": item["data"]} if isinstance(item.get("data"), str) else {}) | dict(item)


def _annotate(row: Row, source: str, schema: TaskSchema) -> Annotated:
    by_user: dict[str | None, Annotation] = defaultdict(Annotation)
    for name in _ANNOTATION_KEYS:
        if not isinstance(row.cells.get(name), list):
            continue
        for mark in map(_as_mark, _MARKS.validate_python(row.cells[name])):
            if mark.start is None or mark.end is None:
                by_user[mark.user].choices.setdefault(name, []).append(mark.label)
            else:
                by_user[mark.user].entities.append(
                    AnnotatedEntity(mark.start, mark.end, mark.label, name, mark.text, id=mark.id)
                )
    if isinstance(row.cells.get("label"), str):
        by_user[None].choices["label"] = [row.cells["label"]]
    text = schema.inputs[0].find(row.cells) if schema.inputs else None
    relations = _RELATIONS.validate_python(row.cells.get("relations") or []) if schema.kind == "relations" else []
    for user, annotation in by_user.items():
        annotation.annotator = user or source
        if isinstance(text, str):
            _convert_utf16_offsets(annotation, text)
        ids = {entity.id: index for index, entity in enumerate(annotation.entities) if entity.id}
        for relation in relations:
            annotation.add_relation(relation.from_id, relation.to_id, relation.type, ids)
    annotations = list(by_user.values()) or [Annotation(source, "blank")]
    identity = None if row.cells.get("id") is None else str(row.cells["id"])
    return Annotated(row.where, row.cells, annotations=annotations, identity=identity)


def _as_mark(mark: str | tuple[int, int, str] | _Mark) -> _Mark:
    if isinstance(mark, tuple):
        return _Mark.model_validate({"start": mark[0], "end": mark[1], "label": mark[2]})
    return _Mark(label=mark) if isinstance(mark, str) else mark


def _convert_utf16_offsets(annotation: Annotation, text: str) -> None:
    """doccano counts an emoji as two, but exports the spans that a program imported with the numbers that they had."""
    if text.isascii() or any(entity.text for entity in annotation.entities):
        return
    wide_indices = (index for index, character in enumerate(text) if character > "\uffff")
    ends = [index + count + 2 for count, index in enumerate(wide_indices)]
    moved = [
        entity._replace(
            start=entity.start - bisect.bisect(ends, entity.start), end=entity.end - bisect.bisect(ends, entity.end)
        )
        for entity in annotation.entities
    ]
    if moved != annotation.entities and _count_word_edges(moved, text) >= _count_word_edges(annotation.entities, text):
        annotation.entities = moved
        annotation.remarks.append(("entities", "texts whose offsets were converted from UTF-16 to characters"))


def _count_word_edges(entities: list[AnnotatedEntity], text: str) -> int:
    """Count the edges of the entities that are also edges of words."""

    def is_edge(inside: int, outside: int) -> bool:
        if not 0 <= inside < len(text) or text[inside].isspace():
            return False
        return not (text[inside].isalnum() and outside >= 0 and text[outside : outside + 1].isalnum())

    return sum(is_edge(entity.start, entity.start - 1) + is_edge(entity.end - 1, entity.end) for entity in entities)


DOCCANO = Format("doccano", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
