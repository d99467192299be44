"""PubTator: an article's title and abstract, then a line for each mention and each relation."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Relation
from raytrain.data.io.formats.limits import DOCUMENT_CHARACTERS
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

_PASSAGE = re.compile(r"([^\s|]+)\|([ta])\|(.*)")
_OFFSET = re.compile(r"[0-9]{1,9}")
_GLANCE = 1 << 14

Line = tuple[int, str]


def is_pubtator(source: Source, encoding: str) -> bool:
    with source.open(encoding) as stream:
        return re.match(r"\s*([^\s|]+)\|t\|.*\n\1(\|a\||\t)", stream.read(_GLANCE)) is not None


def read_pubtator(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    with source.open(reading.encoding) as stream:
        for lines in _articles(source, stream):
            yield _article(source, lines)


def _articles(source: Source, stream: TextIO) -> Iterator[list[Line]]:
    """Each starts at its title, since the empty line between two is often lost when files are joined."""
    lines: list[Line] = []
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(DOCUMENT_CHARACTERS + 1), ""), 1):
        if lines and (found := _PASSAGE.match(line)) and found[2] == "t":
            yield lines
            lines, size = [], 0
        if (size := size + len(line)) > DOCUMENT_CHARACTERS:
            raise InputError(f"{source.name}:{number}: one article is over {DOCUMENT_CHARACTERS:,} characters.")
        if line.strip():
            lines.append((number, line.removesuffix("\n")))
    if lines:
        yield lines


def _article(source: Source, lines: list[Line]) -> Row:
    where = f"{source.name}:{lines[0][0]}"
    passages = list(itertools.takewhile(bool, (_PASSAGE.fullmatch(line) for _, line in lines)))
    if not passages or not passages[0] or passages[0][2] != "t":
        return Row(where, problem="expected PubTator's line for a title, as in 123|t|Title")
    name, texts = passages[0][1], [passage[3] for passage in passages if passage]
    annotation = Annotation()
    for number, line in lines[len(passages) :]:
        own, *cells = line.split("\t")
        if own != name or len(cells) < 3 or (cells[0].isdecimal() and not _is_mention(cells)):
            annotation.faults["entities"] = f"line {number} is neither a mention nor a relation of this article"
        elif _is_mention(cells):
            concept = cells[4].strip() if len(cells) > 4 and cells[4].strip() not in ("", "-", "-1") else None
            annotation.entities.append(
                AnnotatedEntity(int(cells[0]), int(cells[1]), cells[3], "entities", cells[2], concept)
            )
        else:
            annotation.relations.append(Relation(cells[1].strip(), cells[2].strip(), cells[0]))
    concepts = {part for entity in annotation.entities for part in re.split(r"[|+,;]", entity.concept or "")}
    about = {
        "id": name,
        "text": " ".join(texts),
        "title": texts[0],
        "abstract": " ".join(texts[1:]),
        "types": sorted({entity.label for entity in annotation.entities}),
        "concepts": sorted(concepts - {"", "-1"}),
    }
    return Annotated(where, about, annotations=[annotation])


def _is_mention(cells: list[str]) -> bool:
    return len(cells) > 3 and all(_OFFSET.fullmatch(cell) for cell in cells[:2])


PUBTATOR = Format("pubtator", read_pubtator, recognizes=lambda source: is_pubtator(source, "latin-1"))
