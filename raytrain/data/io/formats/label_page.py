"""The answers that `raytrain label` stores: a line for each time that someone labelled, skipped or rejected a text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import JUDGED_ANSWERS, Annotated, AnnotatedEntity, Annotation, Status
from raytrain.data.io.formats.exports import read_export
from raytrain.data.io.formats.registry import AnnotationTool, Format
from raytrain.data.records import BadRow, Row, TaskSchema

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
    """A job that names the columns of its other files finds these texts and answers under those names too."""
    line = _Line.model_validate(row.cells)
    item = str(row.cells.get(ITEM))
    annotation = Annotation(line.annotator, _STATUS[line.status], line.time)
    if line.answers is not None:  # the pair was a suggestion, so a rejection is a vote too
        annotation.choices[JUDGED_ANSWERS] = [json.dumps(line.answers)]
        annotation.question = item
        return Annotated(row.where, row.cells, annotations=[annotation], identity=item)
    names = {column.key: column.names[0] for column in (*schema.inputs, *schema.answers)}
    if "text_pair" in row.cells and schema.answers and not names.keys() & {"data.text_pair", "data.domain"}:
        raise BadRow("the answer is for two texts; set data.text_pair: text_pair")
    field = names.get("data.label", "label")
    annotation.entities = [AnnotatedEntity(each.start, each.end, each.label, field) for each in line.entities]
    if line.label is not None or line.labels is not None:
        annotation.choices[field] = [line.label] if line.label is not None else line.labels or []
    own = {"data.text": "text", "data.text_pair": "text_pair", "data.label": "entities"}
    renamed = {names[key]: row.cells[name] for key, name in own.items() if key in names and name in row.cells}
    return Annotated(row.where, {**row.cells, **renamed}, annotations=[annotation], identity=item)


LABEL_PAGE = Format("raytrain", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
