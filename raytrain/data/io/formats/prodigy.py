"""Prodigy's `db-out`: a line for each time that someone accepted, rejected or ignored what they were shown."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Relation, Status
from raytrain.data.io.formats.exports import read_export
from raytrain.data.io.formats.registry import AnnotationTool, Format
from raytrain.data.records import Row, TaskSchema

_STATUS: dict[str, Status] = {"accept": "done", "reject": "rejected", "ignore": "ignored"}
_SPAN_VIEWS = ("ner", "ner_manual", "spans", "spans_manual")


class _Span(BaseModel):
    start: int
    end: int
    label: str | None = None
    text: str | None = None
    answer: str = "accept"


class _Relation(BaseModel):
    head_span: _Span
    child_span: _Span
    label: str


class _Option(BaseModel):
    id: str
    text: str | None = None


class _Task(BaseModel):
    answer: Literal["accept", "reject", "ignore"] = "accept"
    label: Any = None
    accept: list[str] | None = None
    options: list[_Option] = []
    spans: list[_Span] | None = None
    relations: list[_Relation] | None = None
    view: str | None = Field(default=None, alias="_view_id")
    is_binary: bool | None = Field(default=None, alias="_is_binary")
    annotator: str | None = Field(default=None, alias="_annotator_id")
    session: str | None = Field(default=None, alias="_session_id")
    input_hash: str | None = Field(default=None, alias="_input_hash")
    time: str | None = Field(default=None, alias="_timestamp")


def _is_export(head: Sequence[Mapping[str, Any]], schema: TaskSchema) -> bool:
    """Look for Prodigy's hashes or, since teams often strip those, for its three answers."""
    answered = [item for item in head if isinstance(item.get("answer"), str) and item["answer"] in _STATUS]
    hashed = any("_input_hash" in item or "_task_hash" in item for item in answered)
    return schema.kind != "text" and (hashed or len(answered) > len(head) / 2)


def _cells_of(item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]:
    """Leave out Prodigy's tokens, which must not be taken for the text, since the spans count characters."""
    tokens = item.get("tokens")
    are_objects = isinstance(tokens, list) and all(isinstance(token, dict) for token in tokens)
    return {name: cell for name, cell in item.items() if not (name == "tokens" and are_objects)}


def _annotate(row: Row, source: str, schema: TaskSchema) -> Annotated:
    task = _Task.model_validate(row.cells)
    annotation = Annotation(task.annotator or task.session or source, _STATUS[task.answer], task.time or "")
    identity = task.input_hash or None
    if identity is None and (task.annotator or task.session):
        identity = ""  # with no hash, the text alone joins the annotators' rows
    if any(column.names == ("answer",) for column in schema.answers):  # the job takes yes and no for its classes
        annotation.choices["answer"] = [task.answer]
        annotation.status = "ignored" if task.answer == "ignore" else "done"
        if identity is not None:
            identity = f"{identity} {task.label}"
    elif schema.takes_spans:
        _add_spans(annotation, task)
    elif task.accept is not None:
        names = {option.id: option.text for option in task.options if option.id.isdecimal()}
        annotation.choices["accept"] = [names.get(choice) or choice for choice in task.accept]
    elif isinstance(task.label, str) and "answer" in row.cells:
        annotation.choices["label"] = [task.label]
        annotation.question = task.label
    if annotation.is_usable and _is_other_kind_of_work(task, annotation, schema):
        return Annotated(row.where, row.cells, identity=identity)
    if task.view == "review" and annotation.status == "done":
        annotation.status = "approved"
    return Annotated(row.where, row.cells, annotations=[annotation], identity=identity)


def _is_other_kind_of_work(task: _Task, annotation: Annotation, schema: TaskSchema) -> bool:
    """One dataset may hold several kinds of work, and a text that was only classified does not lack entities."""
    if schema.takes_spans and task.view in ("choice", "classification", "text_input"):
        return task.spans is None
    if schema.kind == "relations":
        return task.view in _SPAN_VIEWS and task.relations is None
    return not schema.takes_spans and task.view in (*_SPAN_VIEWS, "relations") and not annotation.choices


def _add_spans(annotation: Annotation, task: _Task) -> None:
    for span in task.spans or []:
        if span.label is None:
            annotation.faults["entities"] = f"the span at {span.start} to {span.end} has no label"
        elif span.answer == "accept":
            annotation.entities.append(AnnotatedEntity(span.start, span.end, span.label, "spans", span.text))
        else:
            annotation.remarks.append(("entities", "spans that were rejected or ignored, and are left out"))
    if task.is_binary or task.view == "ner":
        annotation.question = json.dumps([entity.span for entity in annotation.entities])
    indices = {(entity.start, entity.end): index for index, entity in enumerate(annotation.entities)}
    for relation in task.relations or []:
        head, tail = (indices.get((span.start, span.end)) for span in (relation.head_span, relation.child_span))
        if head is None or tail is None:
            annotation.remarks.append(("relations", "relations of a word that is not an entity, which are left out"))
        else:
            annotation.relations.append(Relation(head, tail, relation.label))


PRODIGY = Format("prodigy", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
