"""CoNLL: a token on each line with its tag in the last column, and a blank line between sentences."""

import itertools
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import Reading
from raytrain.data.formats.text import read_text
from raytrain.data.records import Column, Row, fold
from raytrain.data.sources import Source
from raytrain.data.tags import TAG_FORMS, is_tag
from raytrain.errors import InputError

_COMMENT = re.compile(r"# ?[\w. ]+ = ")
_HEADER_WORDS = {"token", "tokens", "word", "words", "text"}

Line = tuple[int, list[str]]


def read_conll(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    """Rows have the tokens under the name of the first wanted column, and the tags under that of the second."""
    token_at, tag_at = _positions(reading, wanted)
    labelled = len(wanted) > 1 and wanted[1].required
    if not labelled and not reading.format and _is_prose(source, reading):
        yield from read_text(source, reading, wanted)
        return
    document, started = 0, False
    with source.open(reading.encoding) as stream:
        lines = ((number, _cells(line, reading.separator)) for number, line in enumerate(stream, 1))
        for kind, run in itertools.groupby(lines, key=_kind):
            document += kind == "document"
            if kind != "token":
                continue
            sentence = list(run)
            number, first = sentence[0]
            if not started and len(first) > 1 and fold(first[0]) in _HEADER_WORDS and not is_tag(first[tag_at]):
                yield Row(f"{source.name}:{number}", note="passed over, as it is a header")
                del sentence[0]
            started = True
            if not sentence:
                continue
            cells: dict[str, object] = {"document": f"{source.name}#{document}", **source.place}
            if labelled:
                if problem := _untagged(source, sentence, max(token_at, tag_at, 1) + 1, tag_at):
                    yield problem
                    continue
                cells[wanted[1].names[0]] = [line[tag_at].strip() for _, line in sentence]
            cells[wanted[0].names[0]] = [line[min(token_at, len(line) - 1)] for _, line in sentence]
            yield Row(f"{source.name}:{sentence[0][0]}", cells)


def _is_prose(source: Source, reading: Reading) -> bool:
    """A file to be tagged may be running text, whose lines hold several words and do not end in a tag."""
    with source.open(reading.encoding) as stream:
        lines = [_cells(line, reading.separator) for line in itertools.islice(stream, 200)]
    longer = [cells for cells in lines if len(cells) > 1]
    return not reading.columns and sum(is_tag(cells[-1]) for cells in longer) < len(longer) / 2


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


def _positions(reading: Reading, wanted: Sequence[Column]) -> tuple[int, int]:
    if not reading.columns:
        return 0, -1
    positions = {name: index for index, name in enumerate(reading.columns)}
    found = [column.find(positions) for column in wanted[:2]]
    for column, index in zip(wanted, found, strict=False):
        if index is None:
            raise InputError(f"data.columns has {column.absent_from(reading.columns)}.")
    return found[0], found[1] if len(found) > 1 else -1


def _untagged(source: Source, sentence: list[Line], width: int, tag_at: int) -> Row | None:
    for number, cells in sentence:
        if len(cells) < width:
            reason = "a token with no tag; if tabs or spaces do not separate the columns, set data.separator"
            return Row(f"{source.name}:{number}", problem=reason)
        if not is_tag(cells[tag_at].strip()):
            return Row(f"{source.name}:{number}", problem=f"the tag column does not hold {TAG_FORMS}")
    return None
