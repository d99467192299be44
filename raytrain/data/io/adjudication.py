"""From every annotator's work on a text to the one answer that a model is given, counting what is set aside."""

import dataclasses
import hashlib
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import IO, Any

from raytrain.config.data import ReadOptions
from raytrain.config.validation import some
from raytrain.data.io.agreement import Agreement
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Relation, with_spans
from raytrain.data.records import BadRow, Column, Row, TaskSchema, fold
from raytrain.errors import InputError

Answer = frozenset[Hashable]

MAX_ANNOTATORS = 1000

_UNANNOTATED = "texts that nobody has annotated, which are left out"
_UNLABELLED = "texts for which no label was chosen, which are left out"
_BLANK = "texts with nothing marked, which are kept, though the tool saves a text that nobody saw in the same way"
_REPLACED = "annotations that the same annotator did again, which are left out"
_OVERRULED = "annotations that a review or the ground truth overrules, which are left out"
_PARTLY_ASKED = "texts that were judged on some labels only, whose other labels count as absent"
_SUGGESTED = "texts in which only suggested spans were judged, whose other words count as no entity"


def majority(answers: Sequence[Answer]) -> Answer:
    """What more than half of the annotators gave, and what exactly half gave if the last is among them.

    Any two things that are kept were thus given by one annotator, so spans overlap only if somebody's did.
    """
    votes = Counter(part for answer in answers for part in answer)
    return frozenset(part for part, count in votes.items() if 2 * count + (part in answers[-1]) > len(answers))


def plurality(answers: Sequence[Answer]) -> Answer:
    """The whole answer that most annotators gave or, among those that tie, the last."""
    return max(reversed(answers), key=Counter(answers).__getitem__)


class Adjudication:
    """Rows wait in a temporary file until all have been added, so memory holds only their places."""

    def __init__(self, schema: TaskSchema, reading: ReadOptions) -> None:
        self._schema, self._unanimous = schema, reading.annotators == "unanimous"
        self._spool: IO[bytes] | None = None
        self._places: dict[Hashable, list[int]] = defaultdict(list)
        self._files: dict[str, None] = {}
        self._fields: set[str] = set()
        self._questions: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._agreement, self._shared, self._disputed = Agreement(), 0, 0

    def taking_from(self, rows: Iterator[Row], file: str) -> Iterator[Row]:
        """Keeps the rows whose annotations hold the answer, and passes the others on."""
        for row in rows:
            if not isinstance(row, Annotated):
                yield row
            elif self._schema.answers:
                self._add(row, file)
            else:
                yield row.unjudged(self._schema)

    def _add(self, row: Annotated, file: str) -> None:
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        place = self._spool.tell()
        key = json.dumps(
            [row.identity, *(column.find(row.cells) for column in self._schema.inputs[:1]), self._pair(row)]
        )
        self._places[place if row.identity is None else hashlib.sha256(key.encode()).digest()].append(place)
        stored = [row.where, row.cells, row.fault, [vars(annotation) for annotation in row.annotations]]
        self._spool.write(json.dumps(stored).encode() + b"\n")
        self._files[file] = None
        for each in row.annotations:
            self._fields.update(
                (entity.field for entity in each.entities) if self._schema.takes_spans else each.choices
            )
            if each.question and each.status != "ignored" and not self._schema.takes_spans:
                self._questions.add(each.question)

    def rows(self) -> Iterator[Row]:
        field = self._field()
        for places in self._places.values():
            rows = [self._row_at(place) for place in places]
            if faulty := next((row for row in rows if row.fault), None):
                yield Row(faulty.where, problem=faulty.fault)
            elif field is None and not self._takes_marks(rows[-1]):
                yield from self._as_they_are(rows)
            else:
                try:
                    if (cells := self._resolved(rows, field)) is not None:
                        yield Row(rows[-1].where, cells)
                except BadRow as reason:
                    yield Row(rows[-1].where, problem=str(reason))

    def findings(self) -> list[str]:
        files = list(self._files)
        where = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else "".join(files)
        found = [f"{where}: {what}: {count:,}." for what, count in self._counts.items() if count]
        if self._shared:
            rule = "are left out" if self._unanimous else "take the majority's answer or, in a tie, the latest"
            outcome = f"The other {self._disputed:,} {rule} (data.annotators)." if self._disputed else ""
            agreed = f"who agree on {self._shared - self._disputed:,} ({self._agreement})"
            found.append(f"{where}: texts with several annotators: {self._shared:,}, {agreed}. {outcome}".strip())
        return found

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    @property
    def _column(self) -> Column:
        return self._schema.answers[0]

    def _pair(self, row: Row) -> list[Any]:
        return [column.find(row.cells) for column in self._schema.inputs if column.key == "data.text_pair"]

    def _row_at(self, place: int) -> Annotated:
        assert self._spool
        self._spool.seek(place)
        where, cells, fault, stored = json.loads(self._spool.readline())
        annotations = [Annotation(**each) for each in stored]
        for each in annotations:
            each.entities = [AnnotatedEntity(*entity) for entity in each.entities]
            each.relations = [Relation(*relation) for relation in each.relations]
        return Annotated(where, cells, annotations=annotations, fault=fault)

    def _field(self) -> str | None:
        """The one field of the annotators' work that has the answer. Spans are taken from all, unless one is named."""
        if not self._fields or self._column.key not in ("data.label", "data.target"):
            return None
        if self._schema.takes_spans and not self._schema.is_named:
            return None
        named = self._column.find({field: field for field in sorted(self._fields)})
        if named or self._schema.is_named:
            return str(named) if named else None
        if len(self._fields) > 1:
            raise InputError(
                f"{next(iter(self._files))} has several fields that may hold the answer: {some(sorted(self._fields))}. "
                f"Name one in {self._column.key}."
            )
        return next(iter(self._fields))

    def _takes_marks(self, row: Row) -> bool:
        """Whether the answer is all the spans that were marked, and not some other cell that the job names."""
        if not self._schema.takes_spans:
            return False
        if self._schema.is_named and fold(self._column.names[0]) not in ("entities", "relations", "spans"):
            return False
        return bool(self._fields) or not isinstance(self._column.find(row.cells), list)

    def _as_they_are(self, rows: list[Annotated]) -> Iterator[Row]:
        """The answer is an ordinary cell, on which nobody voted."""
        for row in rows:
            self._counts.update(_set_aside(each) for each in row.annotations if not each.is_usable)
            if any(each.is_usable for each in row.annotations) or (
                not row.annotations and self._column.find(row.cells) is not None
            ):
                yield Row(row.where, row.cells)
            elif not row.annotations:
                self._counts[_UNANNOTATED] += 1

    def _resolved(self, rows: list[Annotated], field: str | None) -> Mapping[str, Any] | None:
        annotations = [each for row in rows for each in row.annotations]
        if len(annotations) > MAX_ANNOTATORS:
            raise BadRow(f"the text has over {MAX_ANNOTATORS:,} annotations")
        self._counts[_UNANNOTATED] += not annotations
        if field is not None and not self._schema.takes_spans:
            annotations = [self._with_choice(each, field) for each in annotations]
        panels = self._panels(annotations)
        if not panels:
            return None
        if self._schema.takes_spans:
            return self._spans(rows[-1].cells, panels, field)
        assert field is not None
        return self._labels(rows[-1].cells, panels, field)

    def _with_choice(self, annotation: Annotation, field: str) -> Annotation:
        """If a single label was asked about throughout, a rejection is the other class."""
        if len(self._questions) == 1 and annotation.question and self._schema.kind == "label":
            if annotation.status == "rejected":
                return dataclasses.replace(annotation, status="done", choices={field: [f"not {annotation.question}"]})
        elif self._schema.kind != "labels" and annotation.is_usable and not annotation.choices.get(field):
            return dataclasses.replace(annotation, status="blank")
        return annotation

    def _panels(self, annotations: list[Annotation]) -> list[list[Annotation]]:
        """The work that counts, oldest first: for the text as a whole, or for each suggestion that was judged."""
        latest: dict[tuple[str | None, str | None], Annotation] = {}
        for each in sorted(annotations, key=lambda each: (each.status == "approved", each.time)):
            if each.status in ("cancelled", "ignored"):
                self._counts[_set_aside(each)] += 1
                continue
            self._counts[_REPLACED] += latest.pop((each.annotator, each.question), None) is not None
            latest[each.annotator, each.question] = each
        by_question: dict[str | None, list[Annotation]] = defaultdict(list)
        for each in latest.values():
            if each.is_usable or each.question:
                by_question[each.question].append(each)
            else:
                self._counts[_set_aside(each)] += 1
        if None in by_question:  # an answer in full says more than any yes or no
            by_question = {None: by_question[None]}
        return [self._best_of(panel) for panel in by_question.values()]

    def _best_of(self, panel: list[Annotation]) -> list[Annotation]:
        if approved := [each for each in panel if each.status == "approved"]:
            self._counts[_OVERRULED] += len(panel) - len(approved)
            return approved
        return [each for each in panel if each.status != "blank"] or panel[-1:]

    def _vote(self, ballots: list[list[Answer]], are_classes: bool) -> Answer | None:
        """`ballots` has the answers of each panel."""
        is_disputed = any(len(set(answers)) > 1 for answers in ballots)
        self._shared += any(len(answers) > 1 for answers in ballots)
        self._disputed += is_disputed
        for answers in ballots:
            self._agreement.add(answers, are_classes)
        if is_disputed and self._unanimous:
            return None
        return frozenset().union(*map(plurality if are_classes else majority, ballots))

    def _labels(self, cells: Mapping[str, Any], panels: list[list[Annotation]], field: str) -> dict[str, Any] | None:
        is_single, first = self._schema.kind != "labels", panels[0][0]
        if is_single and first.status == "blank":
            self._counts[_UNLABELLED] += 1
            return None
        ballots: list[list[Answer]] = [
            [frozenset(each.choices.get(field, []) if each.is_usable else []) for each in panel] for panel in panels
        ]
        if (won := self._vote(ballots, is_single)) is None:
            return None
        is_partial = first.question is not None and len(panels) < len(self._questions)
        if first.question and not won and (is_single or is_partial):
            self._counts["texts whose suggested labels were all rejected, which are left out"] += 1
            return None
        self._counts[_PARTLY_ASKED] += is_partial and not is_single
        self._counts[_BLANK] += first.status == "blank"
        given = [label for panel in panels for each in panel for label in each.choices.get(field, [])]
        labels = list(dict.fromkeys(label for label in given if label in won))
        if len(panels) == len(panels[0]) == 1 and first.is_usable:
            labels = given  # as it stands, which matters if it is a vector of 0s and 1s
        if field not in self._column.names and isinstance(cells.get(field), str):  # it could as well be metadata
            self._counts[f"texts whose answer is taken from {field!r}, since {self._column.key} names no field"] += 1
        answer = labels[0] if is_single and len(labels) == 1 else labels
        return {**cells, "label" if is_single else "labels": answer, self._column.names[0]: answer}

    def _spans(
        self, cells: Mapping[str, Any], panels: list[list[Annotation]], field: str | None
    ) -> dict[str, Any] | None:
        concerns = {"entities", self._schema.kind} | (set() if field else {"mixed"})
        usable = [each for panel in panels for each in panel if each.is_usable]
        for each in usable:
            for concern in sorted(concerns & each.faults.keys()):
                raise BadRow(each.faults[concern])
            self._counts.update(remark for concern, remark in each.remarks if concern in concerns)
        ballots = [[self._marks(each, field) for each in panel] for panel in panels]
        if (won := self._vote(ballots, are_classes=False)) is None:
            return None
        if panels[0][0].question and not won and not any(each.question == "[]" for each in usable):
            self._counts["texts whose suggested spans were all rejected, which are left out"] += 1
            return None
        self._counts[_SUGGESTED] += panels[0][0].question is not None
        self._counts[_BLANK] += panels[0][0].status == "blank"
        entities = {entity[:3]: entity for each in usable for entity in each.entities if entity[:3] in won}
        places = {span: place for place, span in enumerate(entities)}
        links = dict.fromkeys(link for each in usable for link in _links(each) if link in won)
        relations = [Relation(places.get(head, head), places.get(tail, tail), label) for head, tail, label in links]
        found = with_spans(cells, entities.values(), relations, self._schema)
        return found | {self._column.names[0]: found[self._schema.kind]}

    def _marks(self, annotation: Annotation, field: str | None) -> Answer:
        if not annotation.is_usable:
            return frozenset()
        spans = {entity[:3] for entity in annotation.entities if field in (None, entity.field)}
        links = _links(annotation) if self._schema.kind == "relations" else []
        return frozenset(spans | {link for link in links if isinstance(link[0], str) or {*link[:2]} <= spans})


def _links(annotation: Annotation) -> list[tuple[Any, Any, str]]:
    """Its relations with each entity as a span, which means the same to every annotator."""

    def end(place: int | str) -> Any:
        return place if isinstance(place, str) else annotation.entities[place][:3]

    return [(end(head), end(tail), label) for head, tail, label in annotation.relations]


def _set_aside(annotation: Annotation) -> str:
    return f"{annotation.status} annotations, which are left out"
