"""CoNLL: a token on each line with its tag in the last column, and a blank line between sentences."""

import itertools
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.formats.text import place_of, read_text
from raytrain.data.io.sources import Source
from raytrain.data.records import ANSWER_KEYS, Column, Row, TaskSchema, fold
from raytrain.data.tags import TAG_FORMS, is_tag
from raytrain.errors import InputError

_COMMENT = re.compile(r"# ?[\w. ]+ = ")
_HEADER_WORDS = {"token", "tokens", "word", "words", "text"}
_GLANCE_LINES, _GLANCE_CHARACTERS = 200, 1_000_000

Line = tuple[int, list[str]]


def read_conll(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Rows have the tokens under the name of the first wanted column, and the tags under that of the second."""
    labelled = len(wanted) > 1 and wanted[1].required and wanted[1].key in ANSWER_KEYS
    token_at, tag_at = _positions(reading, wanted[: 1 + labelled])
    if not labelled and not reading.format and _is_prose(source, reading):
        yield from read_text(source, reading, [wanted[0].holding("document"), *wanted[1:]], schema)
        return
    document, started, place = 0, False, place_of(source, wanted)
    with source.open(reading.encoding) as stream:
        lines = (
            (number, _cells(line, reading.separator)) for number, line in limits.read_text_lines(stream, source.name)
        )
        for kind, run in itertools.groupby(lines, key=_kind):
            document += kind == "document"
            if kind != "token":
                continue
            sentence = _sentence(source, run)
            number, first = sentence[0]
            if (
                not started
                and len(first) > 1
                and fold(first[0]) in _HEADER_WORDS
                and not _is_tag(first[tag_at], reading)
            ):
                yield Row(f"{source.name}:{number}", note="passed over, as it is a header")
                del sentence[0]
            started = True
            if not sentence:
                continue
            cells: dict[str, object] = {"document": f"{source.name}#{document}", **place}
            if labelled:
                if problem := _untagged(source, reading, sentence, max(token_at, tag_at, 1) + 1, tag_at):
                    yield problem
                    continue
                cells[wanted[1].names[0]] = [line[tag_at].strip() for _, line in sentence]
            cells[wanted[0].names[0]] = [line[min(token_at, len(line) - 1)] for _, line in sentence]
            yield Row(f"{source.name}:{sentence[0][0]}", cells)


def _sentence(source: Source, run: Iterator[Line]) -> list[Line]:
    sentence, characters = [], 0
    advice = "Put a blank line between sentences."
    for line in run:
        sentence.append(line)
        characters += sum(map(len, line[1])) + len(line[1])
        if len(sentence) > limits.SENTENCE_TOKENS:
            raise limits.limit_error(
                f"{source.name}:{sentence[0][0]}", "a sentence", limits.SENTENCE_TOKENS, "tokens", advice
            )
        if characters > limits.DOCUMENT_CHARACTERS:
            raise limits.limit_error(
                f"{source.name}:{sentence[0][0]}", "a sentence", limits.DOCUMENT_CHARACTERS, advice=advice
            )
    return sentence


def _is_prose(source: Source, reading: ReadOptions) -> bool:
    """A file to be tagged may be running text, whose lines hold several words and do not end in a tag.

    A document may also be empty, or a word on each line, or end in "vitamin B". So it takes more to pass for CoNLL.
    """
    if reading.columns:
        return False
    with source.open(reading.encoding) as stream:
        head = stream.read(_GLANCE_CHARACTERS).split("\n", _GLANCE_LINES)[:_GLANCE_LINES]
    longer = [cells for line in head if len(cells := _cells(line, reading.separator)) > 1]
    tags = [cells[-1] for cells in longer if _is_tag(cells[-1], reading)]
    if source.unit(reading.unit) == "file" and source.suffix in (".txt", ".md"):
        return len(tags) < max(0.9 * len(longer), 2) or not any(tag in ("O", "0") or "-" in tag for tag in tags)
    return len(tags) < len(longer) / 2


def _is_tag(cell: str, reading: ReadOptions) -> bool:
    return is_tag(cell) or (bool(reading.labels) and cell.isdecimal())


def _cells(line: str, separator: str | None) -> list[str]:
    # Only ASCII spaces separate: a no-break space can be a token, or part of one.
    line = line.rstrip(" \t\n")
    if not line.strip(f"{separator or ''} \t"):
        return []
    if separator or "\t" in line:
        return line.split(separator or "\t")
    return [line] if _COMMENT.match(line) else [cell for cell in line.split(" ") if cell]


def _kind(line: Line) -> str:
    cells = line[1]
    if not cells or (len(cells) == 1 and _COMMENT.match(cells[0])):
        return "gap"
    return "document" if cells[0].upper() == "-DOCSTART-" else "token"


def _positions(reading: ReadOptions, wanted: Sequence[Column]) -> tuple[int, int]:
    if not reading.columns:
        return 0, -1
    positions = {name: index for index, name in enumerate(reading.columns)}
    found = [column.find(positions) for column in wanted]
    for column, index in zip(wanted, found, strict=True):
        if index is None:
            raise InputError(f"data.columns has {column.absent_from(reading.columns)}.")
    return found[0], found[1] if len(found) > 1 else -1


def _untagged(source: Source, reading: ReadOptions, sentence: list[Line], width: int, tag_at: int) -> Row | None:
    for number, cells in sentence:
        if len(cells) < width:
            reason = "a token with no tag; if tabs or spaces do not separate the columns, set data.separator"
            return Row(f"{source.name}:{number}", problem=reason)
        if not _is_tag(cells[tag_at].strip(), reading):
            return Row(f"{source.name}:{number}", problem=f"the tag column does not hold {TAG_FORMS}")
    return None


CONLL = Format("conll", read_conll, suffixes=(".conll",))
