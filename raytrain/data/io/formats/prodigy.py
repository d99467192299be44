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


class _Card(BaseModel):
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
    """Teams often strip the hashes, and the three answers are then the only sign."""
    answered = [item for item in head if isinstance(item.get("answer"), str) and item["answer"] in _STATUS]
    hashed = any("_input_hash" in item or "_task_hash" in item for item in answered)
    return schema.kind != "text" and (hashed or len(answered) > len(head) / 2)


def _cells_of(item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]:
    """The spans count characters, so Prodigy's tokens must not be taken for the text."""
    tokens = item.get("tokens")
    are_objects = isinstance(tokens, list) and all(isinstance(token, dict) for token in tokens)
    return {name: cell for name, cell in item.items() if not (name == "tokens" and are_objects)}


def _annotate(row: Row, source: str, schema: TaskSchema) -> Annotated:
    card = _Card.model_validate(row.cells)
    annotation = Annotation(card.annotator or card.session or source, _STATUS[card.answer], card.time or "")
    identity = card.input_hash or ("" if card.annotator or card.session else None)
    if any(column.names == ("answer",) for column in schema.answers):  # the job takes yes and no for its classes
        annotation.choices["answer"] = [card.answer]
        annotation.status = "ignored" if card.answer == "ignore" else "done"
        identity = None if identity is None else f"{identity} {card.label}"
    elif schema.takes_spans:
        _add_spans(annotation, card)
    elif card.accept is not None:
        names = {option.id: option.text for option in card.options if option.id.isdecimal()}
        annotation.choices["accept"] = [names.get(choice) or choice for choice in card.accept]
    elif isinstance(card.label, str) and "answer" in row.cells:
        annotation.choices["label"], annotation.question = [card.label], card.label
    if annotation.is_usable and _is_about_something_else(card, annotation, schema):
        return Annotated(row.where, row.cells, identity=identity)
    if card.view == "review" and annotation.status == "done":
        annotation.status = "approved"
    return Annotated(row.where, row.cells, annotations=[annotation], identity=identity)


def _is_about_something_else(card: _Card, annotation: Annotation, schema: TaskSchema) -> bool:
    """One dataset may hold several kinds of work, and a text that was only classified does not lack entities."""
    if schema.takes_spans and card.view in ("choice", "classification", "text_input"):
        return card.spans is None
    if schema.kind == "relations":
        return card.view in _SPAN_VIEWS and card.relations is None
    return not schema.takes_spans and card.view in (*_SPAN_VIEWS, "relations") and not annotation.choices


def _add_spans(annotation: Annotation, card: _Card) -> None:
    for span in card.spans or []:
        if span.label is None:
            annotation.faults["entities"] = f"the span at {span.start} to {span.end} has no label"
        elif span.answer == "accept":
            annotation.entities.append(AnnotatedEntity(span.start, span.end, span.label, "spans", span.text))
        else:
            annotation.remarks.append(("entities", "spans that were rejected or ignored, and are left out"))
    if card.is_binary or card.view == "ner":
        annotation.question = json.dumps([entity[:3] for entity in annotation.entities])
    places = {entity[:2]: place for place, entity in enumerate(annotation.entities)}
    for relation in card.relations or []:
        head, tail = (places.get((span.start, span.end)) for span in (relation.head_span, relation.child_span))
        if head is None or tail is None:
            annotation.remarks.append(("relations", "relations of a word that is not an entity, which are left out"))
        else:
            annotation.relations.append(Relation(head, tail, relation.label))


PRODIGY = Format("prodigy", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
