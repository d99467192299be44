"""brat's standoff format: each text in a `.txt` file, and its annotations in the `.ann` file of the same name."""

import itertools
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation
from raytrain.data.io.formats.documents import whole_text
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

_SPAN = re.compile(r"(T\S*)\t(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:\t(.*))?")
_RELATION = re.compile(r"R\S*\t(\S+) \S+:(\S+) \S+:(\S+)\s*")
_CONCEPT = re.compile(r"N\S*\t\S+ (\S+) (\S+).*")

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
    """Folders that have a text under the same name are taken to be its annotators."""
    text = whole_text(source, reading.encoding)  # with its line ends as they are, since offsets count them
    cells = source.document | {"text": text, "id": source.place["file"].removesuffix(".txt")}
    if standoff is None:
        yield Annotated(source.name, cells)
        return
    lines = [line.removesuffix("\r") for line in whole_text(standoff, reading.encoding).split("\n")]
    annotation = Annotation(source.name.rpartition("/")[0], "done" if any(map(str.strip, lines)) else "blank")
    concepts = {found[1]: found[2] for line in lines if (found := _CONCEPT.fullmatch(line))}
    for number, line in enumerate(lines, 1):
        if found := _SPAN.fullmatch(line):
            _add_span(annotation, found, text, concepts.get(found[1]))
        elif line.strip() and line[0] not in "EAMN#*" and not _RELATION.fullmatch(line):
            annotation.faults["entities"] = f"line {number} of its .ann file is not as brat writes it"
    ids = {entity.id: place for place, entity in enumerate(annotation.entities) if entity.id}
    for line in lines:
        found = _RELATION.fullmatch(line)
        if found and found[2].startswith("T") and found[3].startswith("T"):
            annotation.relate(found[2], found[3], found[1], ids)
        elif found or line.startswith(("E", "*")):
            annotation.remarks.append(("relations", "events, their relations and equivalences, which are not read"))
    types = sorted({entity.label for entity in annotation.entities})
    yield Annotated(source.name, {**cells, "types": types}, annotations=[annotation], identity=cells["id"])


def _add_span(annotation: Annotation, found: re.Match[str], text: str, concept: str | None) -> None:
    """brat also cuts a span at each line break, and such a span is whole."""
    parts = sorted((int(start), int(end)) for start, end in map(str.split, found[3].split(";")))
    start, end, covered = parts[0][0], max(end for _, end in parts), found[4]
    if len(parts) > 1 or "\n" in text[start:end]:
        if covered is not None and sorted(covered.split()) != sorted(" ".join(text[a:b] for a, b in parts).split()):
            annotation.faults["entities"] = f"the span at {start} to {end} does not cover the text that it gives"
        if any(text[before[1] : after[0]].strip() for before, after in itertools.pairwise(parts)):
            annotation.remarks.append(("entities", "discontinuous spans, each read as one span that takes in its gaps"))
        covered = None
    annotation.entities.append(AnnotatedEntity(start, end, found[2], "entities", covered, concept, found[1]))


BRAT = Format("brat", read_brat)
