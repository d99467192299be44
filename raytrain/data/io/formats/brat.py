"""brat's standoff format: each text in a `.txt` file, and its annotations in the `.ann` file of the same name."""

import itertools
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation
from raytrain.data.io.formats.documents import read_whole_text
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

_SPAN = re.compile(r"(?P<id>T\S*)\t(?P<label>\S+) (?P<offsets>\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:\t(?P<text>.*))?")
_RELATION = re.compile(r"R\S*\t(?P<label>\S+) \S+:(?P<head>\S+) \S+:(?P<tail>\S+)\s*")
_CONCEPT = re.compile(r"N\S*\t\S+ (?P<entity>\S+) (?P<concept>\S+).*")

_SIDE_FILE_SUFFIXES = (".ann", ".conf")


def read_brat(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield one row for a text and its annotations. The `.ann` and `.conf` files yield no rows of their own."""
    if source.suffix in _SIDE_FILE_SUFFIXES:
        return
    if not (source.is_brat or source.partners):
        refuse_unlisted_annotations(source, schema)
    yield from _read_document(source, source.partners[0] if source.partners else source.standoff, reading)


def belongs_to_brat(source: Source, schema: TaskSchema) -> bool:
    """Return whether a file that lies among `.ann` files is brat's. A task with no answers reads texts as they are."""
    if not source.is_brat:
        return False
    return source.suffix in _SIDE_FILE_SUFFIXES or (source.suffix == ".txt" and schema.kind != "text")


def refuse_unlisted_annotations(source: Source, schema: TaskSchema) -> None:
    """Refuse a text whose `.ann` file the job does not list, since a change to that file would not be noticed."""
    if schema.takes_spans and schema.answers and source.path.with_suffix(".ann").is_file():
        raise InputError(f"{source.name} has brat's annotations beside it. Name the folder, or the .ann files.")


def _read_document(source: Source, standoff: Source | None, reading: ReadOptions) -> Iterator[Row]:
    """Yield the text's row. Its folder is its annotator, so the same text in several folders has several."""
    text = read_whole_text(source, reading.encoding)  # with its line ends as they are, since offsets count them
    cells = source.document_cells | {"text": text, "id": source.place["file"].removesuffix(".txt")}
    if standoff is None:
        yield Annotated(source.name, cells)
        return
    lines = [line.removesuffix("\r") for line in read_whole_text(standoff, reading.encoding).split("\n")]
    annotation = Annotation(source.name.rpartition("/")[0], "done" if any(map(str.strip, lines)) else "blank")
    concepts = {found["entity"]: found["concept"] for found in map(_CONCEPT.fullmatch, lines) if found}
    for number, line in enumerate(lines, 1):
        if found := _SPAN.fullmatch(line):
            _add_span(annotation, found, text, concepts.get(found["id"]))
        elif line.strip() and line[0] not in "EAMN#*" and not _RELATION.fullmatch(line):
            annotation.faults["entities"] = f"line {number} of its .ann file is not as brat writes it"
    ids = {entity.id: index for index, entity in enumerate(annotation.entities) if entity.id}
    for line in lines:
        found = _RELATION.fullmatch(line)
        if found and found["head"].startswith("T") and found["tail"].startswith("T"):
            annotation.add_relation(found["head"], found["tail"], found["label"], ids)
        elif found or line.startswith(("E", "*")):
            annotation.remarks.append(("relations", "events, their relations and equivalences, which are not read"))
    types = sorted({entity.label for entity in annotation.entities})
    yield Annotated(source.name, {**cells, "types": types}, annotations=[annotation], identity=cells["id"])


def _add_span(annotation: Annotation, line: re.Match[str], text: str, concept: str | None) -> None:
    """Add an entity that runs from its first fragment to its last.

    brat also cuts a span into fragments at each line break, and such a span does not count as discontinuous.
    """
    fragments = sorted((int(start), int(end)) for start, end in map(str.split, line["offsets"].split(";")))
    start = min(start for start, _ in fragments)
    end = max(end for _, end in fragments)
    covered = line["text"]
    if len(fragments) > 1 or "\n" in text[start:end]:
        words = " ".join(text[first:last] for first, last in fragments).split()
        if covered is not None and sorted(covered.split()) != sorted(words):
            annotation.faults["entities"] = f"the span at {start} to {end} does not cover the text that it gives"
        gaps = (text[gap_start:gap_end] for (_, gap_start), (gap_end, _) in itertools.pairwise(fragments))
        if any(gap.strip() for gap in gaps):
            annotation.remarks.append(("entities", "discontinuous spans, each read as one span that takes in its gaps"))
        covered = None
    annotation.entities.append(AnnotatedEntity(start, end, line["label"], "entities", covered, concept, line["id"]))


BRAT = Format("brat", read_brat)
