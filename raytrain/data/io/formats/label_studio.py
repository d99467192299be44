"""Label Studio's JSON, with `annotations` or the older `completions`, and its JSON-MIN."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Status
from raytrain.data.io.formats.exports import read_export
from raytrain.data.io.formats.registry import AnnotationTool, Format
from raytrain.data.records import BadRow, Row, TaskSchema

_ANNOTATION_KEYS = ("annotations", "completions")
_METADATA_KEYS = {
    "id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "was_cancelled"
}  # fmt: skip
_ADDRESS = re.compile(r"(/data/(upload|local-files)/|(s3|gs|azure-blob)://).+|https?://\S+\.txt(\?\S*)?")


class _Value(BaseModel):
    start: int | str | None = Field(default=None, union_mode="left_to_right")
    end: int | str | None = Field(default=None, union_mode="left_to_right")
    text: str | list[str] | None = None
    labels: list[str] | None = None
    choices: list[str] | None = None
    taxonomy: list[list[str]] | None = None
    rating: str | None = None
    number: str | None = None


class _Result(BaseModel):
    type: str = ""
    id: str | None = None
    from_name: str = ""
    to_name: str = ""
    value: _Value = _Value()
    from_id: str = ""
    to_id: str = ""
    direction: str = "right"
    labels: list[str] | None = None


class _Person(BaseModel):
    id: str | None = None
    email: str | None = None


class _Review(BaseModel):
    accepted: bool | None = None
    created_at: str = ""


class _StoredAnnotation(BaseModel):
    result: list[_Result] | None = None
    completed_by: str | _Person | None = None
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None
    last_action: str | None = None
    reviews: list[_Review] | None = None
    created_at: str | None = None
    updated_at: str | None = None

    @property
    def status(self) -> Status:
        if self.was_cancelled or self.skipped:
            return "cancelled"
        verdict = sorted(self.reviews, key=lambda review: review.created_at)[-1].accepted if self.reviews else None
        if self.last_action == "rejected" or (verdict is False and self.last_action != "updated"):
            return "rejected"
        approved = self.ground_truth or verdict or self.last_action in ("accepted", "fixed_and_accepted")
        return "approved" if approved else "done"


_STORED_ANNOTATIONS = TypeAdapter(list[_StoredAnnotation])


def _is_export(head: Sequence[Mapping[str, Any]], schema: TaskSchema) -> bool:
    if any(map(_is_task, head)):
        return True
    return schema.kind != "text" and any(_is_json_min(item, schema) for item in head)


def _cells_of(item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]:
    """Put the task's own data beside its other keys. If no field is called `text`, its only string is the text."""
    if not _is_task(item):
        return dict(item)
    cells = item["data"] | {name: cell for name, cell in item.items() if name not in item["data"]}
    strings = [value for value in item["data"].values() if isinstance(value, str)]
    if "text" not in cells and len(strings) == 1:
        cells["text"] = strings[0]
    text = cells.get(reading.text or "text")
    if isinstance(text, str) and _ADDRESS.fullmatch(text):
        raise BadRow("the export has the address of this task's text, and not the text; import the texts themselves")
    return cells


def _annotate(row: Row, source: str, schema: TaskSchema) -> Annotated:
    if not _is_task(row.cells):
        return _annotate_json_min(row, schema)
    key = next((key for key in _ANNOTATION_KEYS if row.cells.get(key)), _ANNOTATION_KEYS[0])
    raw = row.cells.get(key) or []
    stored = _STORED_ANNOTATIONS.validate_python(raw)
    annotations = [_annotation(work, f"unnamed {number}") for number, work in enumerate(stored)]
    # A job may reach into the work by a dotted path, which must not find what was cancelled.
    usable = [work for work, annotation in zip(raw, annotations, strict=True) if annotation.is_usable]
    return Annotated(row.where, {**row.cells, key: usable}, annotations=annotations, identity=_identity(row))


def _annotate_json_min(row: Row, schema: TaskSchema) -> Annotated:
    """JSON-MIN has a row for each annotation, and does not tell the task's data from the annotator's answers."""
    cells = row.cells
    inputs = {name.casefold() for column in schema.inputs for name in column.names}
    if "annotation_id" in cells and not cells["annotation_id"]:
        return Annotated(row.where, cells)
    results = [
        {"from_name": name, "value": value}
        for name, cell in cells.items()
        if name not in _METADATA_KEYS and name.casefold() not in inputs
        for value in _values_in(cell)
    ]
    work = _StoredAnnotation.model_validate({**cells, "result": results, "completed_by": cells.get("annotator")})
    annotation = _annotation(work, None)
    annotation.faults["relations"] = "JSON-MIN does not hold relations; export the project as JSON"
    return Annotated(row.where, cells, annotations=[annotation], identity=_identity(row))


def _values_in(cell: Any) -> list[dict[str, Any]]:
    if isinstance(cell, str):
        return [{"choices": [cell]}]
    if isinstance(cell, list) and all(isinstance(value, str) for value in cell):
        return [{"choices": cell}]
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if isinstance(value, dict)]
    return [value for value in values if value.keys() & {"start", "choices", "taxonomy", "rating", "number"}]


def _annotation(work: _StoredAnnotation, unnamed: str | None) -> Annotation:
    person = work.completed_by
    name = (person.id or person.email) if isinstance(person, _Person) else person
    annotation = Annotation(name or unnamed, work.status, work.updated_at or work.created_at or "")
    results = work.result or []
    spans = [result for result in results if result.value.start is not None]
    labelled = {result.id for result in spans if result.value.labels}
    for result in spans:
        if result.value.labels or result.id not in labelled:  # else it is a further choice or a note on a span
            _add_span(annotation, result)
    if len({result.to_name for result in spans}) > 1:
        annotation.faults["mixed"] = "its spans are in several texts; name one field of spans in data.label"
    ids = {entity.id: index for index, entity in enumerate(annotation.entities) if entity.id}
    for result in results:
        if result.type == "relation":
            for head, tail in _heads_and_tails(result):
                for label in result.labels or ["related"]:
                    annotation.add_relation(head, tail, label, ids)
        elif result.value.start is None and (chosen := _choices_in(result.value)):
            annotation.choices.setdefault(result.from_name, []).extend(chosen)
    return annotation


def _heads_and_tails(relation: _Result) -> list[tuple[str, str]]:
    forward = (relation.from_id, relation.to_id)
    backward = (relation.to_id, relation.from_id)
    if relation.direction == "bi":
        return [forward, backward]
    return [backward] if relation.direction == "left" else [forward]


def _add_span(annotation: Annotation, result: _Result) -> None:
    value = result.value
    if result.type in ("hypertextlabels", "paragraphlabels") or not (
        isinstance(value.start, int) and isinstance(value.end, int)
    ):
        annotation.faults["entities"] = "a span is in HTML, a dialogue or a recording, and not in plain text"
    elif not value.labels:
        annotation.faults["entities"] = f"the span at {value.start} to {value.end} has no label"
    else:
        text = value.text if isinstance(value.text, str) else None
        annotation.entities += [
            AnnotatedEntity(value.start, value.end, label, result.from_name, text, id=result.id)
            for label in value.labels
        ]


def _choices_in(value: _Value) -> list[str]:
    typed = value.text if isinstance(value.text, list) else []
    paths = [" > ".join(path) for path in value.taxonomy or []]
    return value.choices or paths or typed or [each for each in (value.rating, value.number) if each]


def _identity(row: Row) -> str | None:
    return None if row.cells.get("id") is None else str(row.cells["id"])


def _is_task(item: Mapping[str, Any]) -> bool:
    """Return whether a record is a task of the full JSON export, rather than a row of JSON-MIN."""
    has_list = any(isinstance(item.get(key), list) for key in (*_ANNOTATION_KEYS, "predictions"))
    if not has_list or not isinstance(item.get("data"), dict):
        return False
    first_annotations = _first_items(item.get(key) for key in _ANNOTATION_KEYS)
    return all(isinstance(annotation, dict) and "result" in annotation for annotation in first_annotations)


def _is_json_min(item: Mapping[str, Any], schema: TaskSchema) -> bool:
    """Look for the annotator's columns or, without those, for an answer in Label Studio's form."""
    if {"annotator", "annotation_id"} <= item.keys():
        return True
    if schema.kind == "entities" and isinstance(schema.inputs[0].find(item), str):
        spans = [span for span in _first_items(item.values()) if isinstance(span, dict)]
        return any({"start", "end", "labels"} <= span.keys() for span in spans)
    return schema.kind == "labels" and any(
        isinstance(cell, dict) and list(cell) == ["choices"] for cell in item.values()
    )


def _first_items(cells: Iterable[Any]) -> list[Any]:
    """Return the first item of each cell that is a list with something in it."""
    return [cell[0] for cell in cells if isinstance(cell, list) and cell]


LABEL_STUDIO = Format("label_studio", read_export, tool=AnnotationTool(_is_export, _cells_of, _annotate))
