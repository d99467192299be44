"""PubTator: an article's title and abstract, then a line for each mention and each relation."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated, AnnotatedEntity, Annotation, Relation
from raytrain.data.io.formats.limits import DOCUMENT_CHARACTERS
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

_PASSAGE = re.compile(r"(?P<id>[^\s|]+)\|(?P<kind>[ta])\|(?P<text>.*)")
_OFFSET = re.compile(r"[0-9]{1,9}")
_PEEK_CHARACTERS = 1 << 14


class PubTatorLine(NamedTuple):
    """A line of the file, with its number."""

    number: int
    text: str


def is_pubtator(source: Source, encoding: str) -> bool:
    """Return whether a file starts with a title, followed by the same article's abstract or a mention."""
    with source.open(encoding) as stream:
        return re.match(r"\s*([^\s|]+)\|t\|.*\n\1(\|a\||\t)", stream.read(_PEEK_CHARACTERS)) is not None


def read_pubtator(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    with source.open(reading.encoding) as stream:
        for lines in _articles(source, stream):
            yield _article(source, lines)


def _articles(source: Source, stream: TextIO) -> Iterator[list[PubTatorLine]]:
    """Yield each article's lines. One starts at its title, since joining files often loses the empty line before."""
    lines: list[PubTatorLine] = []
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(DOCUMENT_CHARACTERS + 1), ""), 1):
        passage = _PASSAGE.match(line)
        if lines and passage and passage["kind"] == "t":
            yield lines
            lines = []
            size = 0
        size += len(line)
        if size > DOCUMENT_CHARACTERS:
            raise InputError(f"{source.name}:{number}: one article is over {DOCUMENT_CHARACTERS:,} characters.")
        if line.strip():
            lines.append(PubTatorLine(number, line.removesuffix("\n")))
    if lines:
        yield lines


def _article(source: Source, lines: list[PubTatorLine]) -> Row:
    where = f"{source.name}:{lines[0].number}"
    passages = []
    for line in lines:
        passage = _PASSAGE.fullmatch(line.text)
        if not passage:
            break
        passages.append(passage)
    if not passages or passages[0]["kind"] != "t":
        return Row(where, problem="expected PubTator's line for a title, as in 123|t|Title")
    article_id = passages[0]["id"]
    title, *abstract = (passage["text"] for passage in passages)
    annotation = Annotation()
    for line in lines[len(passages) :]:
        line_id, *cells = line.text.split("\t")
        if line_id != article_id or len(cells) < 3 or (cells[0].isdecimal() and not _is_mention(cells)):
            annotation.faults["entities"] = f"line {line.number} is neither a mention nor a relation of this article"
        elif _is_mention(cells):
            annotation.entities.append(_mention(cells))
        else:
            label, head, tail, *_ = cells
            annotation.relations.append(Relation(head.strip(), tail.strip(), label))
    concepts = {concept for entity in annotation.entities for concept in re.split(r"[|+,;]", entity.concept or "")}
    article = {
        "id": article_id,
        "text": " ".join([title, *abstract]),
        "title": title,
        "abstract": " ".join(abstract),
        "types": sorted({entity.label for entity in annotation.entities}),
        "concepts": sorted(concepts - {"", "-1"}),
    }
    return Annotated(where, article, annotations=[annotation])


def _mention(cells: list[str]) -> AnnotatedEntity:
    start, end, text, label, *rest = cells
    concept = rest[0].strip() if rest else ""
    return AnnotatedEntity(
        int(start), int(end), label, "entities", text, None if concept in ("", "-", "-1") else concept
    )


def _is_mention(cells: list[str]) -> bool:
    return len(cells) > 3 and all(_OFFSET.fullmatch(cell) for cell in cells[:2])


PUBTATOR = Format("pubtator", read_pubtator, recognizes=lambda source: is_pubtator(source, "latin-1"))
