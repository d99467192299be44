"""Deciding on one answer for each text from all its annotators' work, and counting what is left out."""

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
from raytrain.data.io.formats.annotations import (
    JUDGED_ANSWERS,
    Annotated,
    AnnotatedEntity,
    Annotation,
    Relation,
    with_spans,
)
from raytrain.data.records import BadRow, Column, Row, TaskSchema, fold
from raytrain.data.tags import Span
from raytrain.errors import InputError

Answer = frozenset[Hashable]
"""One annotator's answer is the set of labels, or of spans and relations, that they gave."""

MAX_ANNOTATORS = 1000

_UNANNOTATED = "texts that nobody has annotated, which are left out"
_UNLABELLED = "texts for which no label was chosen, which are left out"
_BLANK = "texts with nothing marked, which are kept, though the tool saves a text that nobody saw in the same way"
_REPLACED = "annotations that the same annotator did again, which are left out"
_OVERRULED = "annotations that a review or the ground truth overrules, which are left out"
_PARTLY_ASKED = "texts that were judged on some labels only, whose other labels count as absent"
_SUGGESTED = "texts in which only suggested spans were judged, whose other words count as no entity"


def majority(answers: Sequence[Answer]) -> Answer:
    """Return what more than half of the annotators gave, and what exactly half gave if the last is among them.

    Any two things that are kept were thus given by one annotator, so spans overlap only if somebody's did.
    """
    votes = Counter(item for answer in answers for item in answer)
    half = len(answers) / 2
    return frozenset(item for item, count in votes.items() if count > half or (count == half and item in answers[-1]))


def plurality(answers: Sequence[Answer]) -> Answer:
    """Return the whole answer that most annotators gave or, among those that tie, the last."""
    return max(reversed(answers), key=Counter(answers).__getitem__)


class Adjudicator:
    """Collects annotated rows from any number of files, and then yields one row with an answer for each text.

    Rows wait in a temporary file until all have been collected, so memory holds only their offsets.
    """

    def __init__(self, schema: TaskSchema, reading: ReadOptions) -> None:
        self._schema = schema
        self._unanimous = reading.annotators == "unanimous"
        self._spool: IO[bytes] | None = None
        self._offsets: dict[Hashable, list[int]] = defaultdict(list)
        self._files: dict[str, None] = {}
        self._fields: set[str] = set()
        self._questions: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._agreement = Agreement()
        self._multiply_annotated = 0
        self._disputed = 0

    def collect(self, rows: Iterator[Row], file: str) -> Iterator[Row]:
        """Keep the rows whose annotations hold the answer, and yield the others."""
        for row in rows:
            if not isinstance(row, Annotated):
                yield row
            elif self._schema.answers:
                self._add(row, file)
            else:
                yield row.without_answer(self._schema)

    def _add(self, row: Annotated, file: str) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        offset = self._spool.tell()
        self._offsets[offset if row.identity is None else self._text_key(row)].append(offset)
        stored = [row.where, row.cells, row.fault, [vars(annotation) for annotation in row.annotations]]
        self._spool.write(json.dumps(stored).encode() + b"\n")
        self._files[file] = None
        for annotation in row.annotations:
            if self._schema.takes_spans:
                self._fields.update(entity.field for entity in annotation.entities)
            else:
                self._fields.update(annotation.choices)
                if annotation.question and annotation.status != "ignored":
                    self._questions.add(annotation.question)

    def rows(self) -> Iterator[Row]:
        """Yield a row for each collected text that has an answer. Call this once all files have been collected."""
        field = self._answer_field()
        for offsets in self._offsets.values():
            rows = [self._row_at(offset) for offset in offsets]
            if faulty := next((row for row in rows if row.fault), None):
                yield Row(faulty.where, problem=faulty.fault)
            elif field is None and not self._takes_all_spans(rows[-1]):
                yield from self._plain_rows(rows)
            else:
                try:
                    cells = self._resolve(rows, field)
                    if cells is not None:
                        yield Row(rows[-1].where, cells)
                except BadRow as reason:
                    yield Row(rows[-1].where, problem=str(reason))

    def findings(self) -> list[str]:
        """Return sentences that count what was left out, and that say how well the annotators agree."""
        files = list(self._files)
        where = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else "".join(files)
        found = [f"{where}: {what}: {count:,}." for what, count in self._counts.items() if count]
        if self._multiply_annotated:
            rule = "are left out" if self._unanimous else "take the majority's answer or, in a tie, the latest"
            outcome = f"The other {self._disputed:,} {rule} (data.annotators)." if self._disputed else ""
            agreed = f"who agree on {self._multiply_annotated - self._disputed:,} ({self._agreement})"
            found.append(
                f"{where}: texts with several annotators: {self._multiply_annotated:,}, {agreed}. {outcome}".strip()
            )
        return found

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    @property
    def _column(self) -> Column:
        return self._schema.answers[0]

    @property
    def _judges_pairs(self) -> bool:
        return self._fields == {JUDGED_ANSWERS} and bool(self._questions)

    def _text_key(self, row: Annotated) -> bytes:
        """Return a hash that is equal for rows with the same identity, the same text and the same second text."""
        inputs = self._schema.inputs
        text = inputs[0].find(row.cells) if inputs else None
        pair = [column.find(row.cells) for column in inputs if column.key == "data.text_pair"]
        return hashlib.sha256(json.dumps([row.identity, text, pair]).encode()).digest()

    def _row_at(self, offset: int) -> Annotated:
        assert self._spool
        self._spool.seek(offset)
        where, cells, fault, stored = json.loads(self._spool.readline())
        annotations = [Annotation(**each) for each in stored]
        for each in annotations:
            each.entities = [AnnotatedEntity(*entity) for entity in each.entities]
            each.relations = [Relation(*relation) for relation in each.relations]
        return Annotated(where, cells, annotations=annotations, fault=fault)

    def _answer_field(self) -> str | None:
        """Return the one field of the annotations that has the answer. Spans come from all, unless one is named."""
        if self._judges_pairs:
            return JUDGED_ANSWERS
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

    def _takes_all_spans(self, row: Row) -> bool:
        """Return whether the answer is all the spans that were marked, and not some other cell that the job names."""
        if not self._schema.takes_spans:
            return False
        if self._schema.is_named and fold(self._column.names[0]) not in ("entities", "relations", "spans"):
            return False
        return bool(self._fields) or not isinstance(self._column.find(row.cells), list)

    def _plain_rows(self, rows: list[Annotated]) -> Iterator[Row]:
        """Yield the usable rows as they are, since their answer is an ordinary cell on which nobody voted."""
        for row in rows:
            if row.annotations:
                self._counts.update(_left_out(each) for each in row.annotations if not each.is_usable)
                if any(each.is_usable for each in row.annotations):
                    yield Row(row.where, row.cells)
            elif self._column.find(row.cells) is not None:
                yield Row(row.where, row.cells)
            else:
                self._counts[_UNANNOTATED] += 1

    def _count_if(self, finding: str, applies: bool) -> None:
        """Findings are reported in the order in which they were first tested, so one that does not apply adds 0."""
        self._counts[finding] += 1 if applies else 0

    def _resolve(self, rows: list[Annotated], field: str | None) -> Mapping[str, Any] | None:
        """Return one text's cells with the winning answer among them, or None if the text is left out."""
        annotations = [each for row in rows for each in row.annotations]
        if len(annotations) > MAX_ANNOTATORS:
            raise BadRow(f"the text has over {MAX_ANNOTATORS:,} annotations")
        self._count_if(_UNANNOTATED, not annotations)
        if field is not None and not self._schema.takes_spans:
            annotations = [self._with_choice(each, field) for each in annotations]
        groups = self._group_by_question(annotations)
        if not groups:
            return None
        if self._schema.takes_spans:
            return self._vote_on_spans(rows[-1].cells, groups, field)
        assert field is not None
        return self._vote_on_labels(rows[-1].cells, groups, field)

    def _with_choice(self, annotation: Annotation, field: str) -> Annotation:
        """Mark an annotation with no label as blank. If one label was suggested throughout, a no is the other class."""
        if (
            len(self._questions) == 1
            and annotation.question
            and self._schema.kind == "label"
            and field != JUDGED_ANSWERS
        ):
            if annotation.status == "rejected":
                return dataclasses.replace(annotation, status="done", choices={field: [f"not {annotation.question}"]})
        elif self._schema.kind != "labels" and annotation.is_usable and not annotation.choices.get(field):
            return dataclasses.replace(annotation, status="blank")
        return annotation

    def _group_by_question(self, annotations: list[Annotation]) -> list[list[Annotation]]:
        """Return the annotations that vote, oldest first: one group for the text, or one for each suggestion."""
        latest: dict[tuple[str | None, str | None], Annotation] = {}
        for each in sorted(annotations, key=lambda each: (each.status == "approved", each.time)):
            if each.status in ("cancelled", "ignored"):
                self._counts[_left_out(each)] += 1
                continue
            earlier = latest.pop((each.annotator, each.question), None)
            self._count_if(_REPLACED, earlier is not None)
            latest[each.annotator, each.question] = each
        by_question: dict[str | None, list[Annotation]] = defaultdict(list)
        for each in latest.values():
            if each.is_usable or each.question:
                by_question[each.question].append(each)
            else:
                self._counts[_left_out(each)] += 1
        if None in by_question:  # an answer in full says more than any yes or no
            by_question = {None: by_question[None]}
        return [self._voters(group) for group in by_question.values()]

    def _voters(self, group: list[Annotation]) -> list[Annotation]:
        """Return the approved annotations, or else those that are not blank, or else the last."""
        if approved := [each for each in group if each.status == "approved"]:
            self._counts[_OVERRULED] += len(group) - len(approved)
            return approved
        return [each for each in group if each.status != "blank"] or group[-1:]

    def _vote(self, ballots: list[list[Answer]], are_classes: bool) -> Answer | None:
        """Return the winning answer, or None if the text is left out. `ballots` has each group's answers."""
        is_disputed = any(len(set(answers)) > 1 for answers in ballots)
        if any(len(answers) > 1 for answers in ballots):
            self._multiply_annotated += 1
        if is_disputed:
            self._disputed += 1
        for answers in ballots:
            self._agreement.add(answers, are_classes)
        if is_disputed and self._unanimous:
            return None
        rule = plurality if are_classes else majority
        return frozenset().union(*map(rule, ballots))

    def _vote_on_labels(
        self, cells: Mapping[str, Any], groups: list[list[Annotation]], field: str
    ) -> dict[str, Any] | None:
        is_single = self._schema.kind != "labels"
        first = groups[0][0]
        if is_single and first.status == "blank":
            self._counts[_UNLABELLED] += 1
            return None
        ballots: list[list[Answer]] = [
            [frozenset(each.choices.get(field, []) if each.is_usable else []) for each in group] for group in groups
        ]
        winner = self._vote(ballots, are_classes=is_single)
        if winner is None:
            return None
        is_partial = first.question is not None and len(groups) < len(self._questions)
        if first.question and not winner and (is_single or is_partial):
            self._counts["texts whose suggested labels were all rejected, which are left out"] += 1
            return None
        self._count_if(_PARTLY_ASKED, is_partial and not is_single)
        self._count_if(_BLANK, first.status == "blank")
        given = [label for group in groups for each in group for label in each.choices.get(field, [])]
        labels = list(dict.fromkeys(label for label in given if label in winner))
        if len(groups) == len(groups[0]) == 1 and first.is_usable:
            labels = given  # as it stands, which matters if it is a vector of 0s and 1s
        if self._judges_pairs:
            return {**cells, field: labels[0]}
        if field not in self._column.names and isinstance(cells.get(field), str):  # it could as well be metadata
            self._counts[f"texts whose answer is taken from {field!r}, since {self._column.key} names no field"] += 1
        answer = labels[0] if is_single and len(labels) == 1 else labels
        return {**cells, "label" if is_single else "labels": answer, self._column.names[0]: answer}

    def _vote_on_spans(
        self, cells: Mapping[str, Any], groups: list[list[Annotation]], field: str | None
    ) -> dict[str, Any] | None:
        concerns: set[str] = {"entities", self._schema.kind}
        if not field:
            concerns.add("mixed")
        usable = [annotation for group in groups for annotation in group if annotation.is_usable]
        for annotation in usable:
            if faulty := concerns & annotation.faults.keys():
                raise BadRow(annotation.faults[min(faulty)])
            self._counts.update(remark for concern, remark in annotation.remarks if concern in concerns)
        ballots = [[self._span_answer(annotation, field) for annotation in group] for group in groups]
        winner = self._vote(ballots, are_classes=False)
        if winner is None:
            return None
        first = groups[0][0]
        if first.question and not winner and not any(each.question == "[]" for each in usable):
            self._counts["texts whose suggested spans were all rejected, which are left out"] += 1
            return None
        self._count_if(_SUGGESTED, first.question is not None)
        self._count_if(_BLANK, first.status == "blank")
        entities = {entity.span: entity for each in usable for entity in each.entities if entity.span in winner}
        indices = {span: index for index, span in enumerate(entities)}
        kept = dict.fromkeys(relation for each in usable for relation in _relations_by_span(each) if relation in winner)
        relations = [Relation(indices.get(head, head), indices.get(tail, tail), label) for head, tail, label in kept]
        answered = with_spans(cells, entities.values(), relations, self._schema)
        return answered | {self._column.names[0]: answered[self._schema.kind]}

    def _span_answer(self, annotation: Annotation, field: str | None) -> Answer:
        """Return an annotation's spans in `field` and, if the task learns them, the relations among those."""
        if not annotation.is_usable:
            return frozenset()
        spans = {entity.span for entity in annotation.entities if field in (None, entity.field)}
        if self._schema.kind != "relations":
            return frozenset(spans)
        relations = {
            (head, tail, label)
            for head, tail, label in _relations_by_span(annotation)
            if isinstance(head, str) or {head, tail} <= spans
        }
        return frozenset(spans | relations)


def _relations_by_span(annotation: Annotation) -> list[tuple[Any, Any, str]]:
    """Return the relations with each entity as its span, which means the same to every annotator."""

    def resolve(end: int | str) -> Span | str:
        return end if isinstance(end, str) else annotation.entities[end].span

    return [(resolve(head), resolve(tail), label) for head, tail, label in annotation.relations]


def _left_out(annotation: Annotation) -> str:
    return f"{annotation.status} annotations, which are left out"
