"""The answers that `raytrain label` stores: a line for each time that someone labelled, skipped or rejected a text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Status
from raytrain.data.io.formats.exports import read_export
from raytrain.data.io.formats.registry import AnnotationTool, Format
from raytrain.data.records import Row, TaskSchema

ITEM = "raytrain_item"
"""The key that has a text's number in its project, and by which these files are recognised."""

_STATUS: dict[str, Status] = {"done": "done", "reviewed": "approved", "skipped": "cancelled", "rejected": "rejected"}


class _Entity(BaseModel):
    start: int
    end: int
    label: str


class _Line(BaseModel):
    annotator: str
    status: Literal["done", "reviewed", "skipped", "rejected"]
    time: str = ""
    label: str | None = None
    labels: list[str] | None = None
    entities: list[_Entity] = []
    answers: list[dict[str, str]] | None = None


def _is_export(head: Sequence[Mapping[str, Any]], schema: TaskSchema) -> bool:
    return bool(head) and all(ITEM in item for item in head)


def _cells_of(item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]:
    return dict(item)


def _annotate(row: Row, source: str, schema: TaskSchema) -> Annotated:
    line = _Line.model_validate(row.cells)
    item = str(row.cells.get(ITEM))
    annotation = Annotation(line.annotator, _STATUS[line.status], line.time)
    annotation.entities = [AnnotatedEntity(each.start, each.end, each.label, "entities") for each in line.entities]
    if line.label is not None:
        annotation.choices["label"] = [line.label]
    elif line.labels is not None:
        annotation.choices["labels"] = line.labels
    elif line.answers is not None:  # the pair was a suggestion, so a rejection is a vote too
        annotation.choices["answers"] = [json.dumps(line.answers)]
        annotation.question = item
    return Annotated(row.where, row.cells, annotations=[annotation], identity=item)


LABEL_PAGE = Format("raytrain", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
