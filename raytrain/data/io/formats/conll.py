"""CoNLL: a token on each line with its tag in the last column, and a blank line between sentences."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.formats.text import path_cells, read_text
from raytrain.data.io.sources import Source
from raytrain.data.records import ANSWER_KEYS, Column, Row, TaskSchema, fold
from raytrain.data.tags import TAG_FORMS, is_tag
from raytrain.errors import InputError

_COMMENT = re.compile(r"# ?[\w. ]+ = ")
_HEADER_WORDS = {"token", "tokens", "word", "words", "text"}
_PEEK_LINES = 200
_PEEK_CHARACTERS = 1_000_000


class ConllLine(NamedTuple):
    """A line of the file, split into its cells."""

    number: int
    cells: list[str]


def read_conll(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield a row for each sentence, with its tokens and its tags under the names of the first two wanted columns."""
    labelled = len(wanted) > 1 and wanted[1].required and wanted[1].key in ANSWER_KEYS
    token_index, tag_index = _column_indices(reading, wanted[:2] if labelled else wanted[:1])
    if not labelled and not reading.format and _is_prose(source, reading):
        yield from read_text(source, reading, [wanted[0].holding("document"), *wanted[1:]], schema)
        return
    shared = path_cells(source, wanted)
    document = 0
    is_first_sentence = True
    with source.open(reading.encoding) as stream:
        texts = limits.read_text_lines(stream, source.name)
        lines = (ConllLine(number, _split_line(text, reading.separator)) for number, text in texts)
        for kind, group in itertools.groupby(lines, key=_line_kind):
            if kind == "document":
                document += 1
            if kind != "token":
                continue
            sentence = _take_sentence(source, group)
            if is_first_sentence and _is_header(sentence[0].cells, tag_index, reading):
                header = sentence.pop(0)
                yield Row(f"{source.name}:{header.number}", note="passed over, as it is a header")
            is_first_sentence = False
            if not sentence:
                continue
            cells: dict[str, object] = {"document": f"{source.name}#{document}", **shared}
            if labelled:
                width = max(token_index, tag_index, 1) + 1
                if bad_row := _find_untagged(source, reading, sentence, width, tag_index):
                    yield bad_row
                    continue
                cells[wanted[1].names[0]] = [line.cells[tag_index].strip() for line in sentence]
            cells[wanted[0].names[0]] = [line.cells[min(token_index, len(line.cells) - 1)] for line in sentence]
            yield Row(f"{source.name}:{sentence[0].number}", cells)


def _is_header(cells: list[str], tag_index: int, reading: ReadOptions) -> bool:
    return len(cells) > 1 and fold(cells[0]) in _HEADER_WORDS and not _is_tag(cells[tag_index], reading)


def _take_sentence(source: Source, lines: Iterator[ConllLine]) -> list[ConllLine]:
    """Collect a sentence's lines, and refuse it as soon as it is over a limit."""

    def too_long(limit: int, unit: str) -> InputError:
        where = f"{source.name}:{sentence[0].number}"
        return limits.limit_error(where, "a sentence", limit, unit, "Put a blank line between sentences.")

    sentence: list[ConllLine] = []
    characters = 0
    for line in lines:
        sentence.append(line)
        characters += sum(map(len, line.cells)) + len(line.cells)
        if len(sentence) > limits.SENTENCE_TOKENS:
            raise too_long(limits.SENTENCE_TOKENS, "tokens")
        if characters > limits.DOCUMENT_CHARACTERS:
            raise too_long(limits.DOCUMENT_CHARACTERS, "characters")
    return sentence


def _is_prose(source: Source, reading: ReadOptions) -> bool:
    """Return whether a file to be tagged is running text, whose lines hold several words and do not end in a tag.

    A document may also be empty, or a word on each line, or end in "vitamin B". So it takes more to pass for CoNLL.
    """
    if reading.columns:
        return False
    with source.open(reading.encoding) as stream:
        head = stream.read(_PEEK_CHARACTERS).split("\n", _PEEK_LINES)[:_PEEK_LINES]
    lines = (_split_line(line, reading.separator) for line in head)
    with_several_cells = [cells for cells in lines if len(cells) > 1]
    tags = [cells[-1] for cells in with_several_cells if _is_tag(cells[-1], reading)]
    if source.unit(reading.unit) == "file" and source.suffix in (".txt", ".md"):
        return len(tags) < max(0.9 * len(with_several_cells), 2) or not any(
            tag in ("O", "0") or "-" in tag for tag in tags
        )
    return len(tags) < len(with_several_cells) / 2


def _is_tag(cell: str, reading: ReadOptions) -> bool:
    return is_tag(cell) or (bool(reading.labels) and cell.isdecimal())


def _split_line(line: str, separator: str | None) -> list[str]:
    # Only ASCII spaces separate: a no-break space can be a token, or part of one.
    line = line.rstrip(" \t\n")
    if not line.strip(f"{separator or ''} \t"):
        return []
    if separator or "\t" in line:
        return line.split(separator or "\t")
    return [line] if _COMMENT.match(line) else [cell for cell in line.split(" ") if cell]


def _line_kind(line: ConllLine) -> str:
    cells = line.cells
    if not cells or (len(cells) == 1 and _COMMENT.match(cells[0])):
        return "gap"
    return "document" if cells[0].upper() == "-DOCSTART-" else "token"


def _column_indices(reading: ReadOptions, wanted: Sequence[Column]) -> tuple[int, int]:
    """Return the indices of the token's cell and the tag's: the first and the last, unless `data.columns` says."""
    if not reading.columns:
        return 0, -1
    positions = {name: index for index, name in enumerate(reading.columns)}
    found = [column.find(positions) for column in wanted]
    for column, index in zip(wanted, found, strict=True):
        if index is None:
            raise InputError(f"data.columns has {column.absent_from(reading.columns)}.")
    return found[0], found[1] if len(found) > 1 else -1


def _find_untagged(
    source: Source, reading: ReadOptions, sentence: list[ConllLine], width: int, tag_index: int
) -> Row | None:
    """Return a bad row for the sentence's first line that has no valid tag, if there is one."""
    for number, cells in sentence:
        if len(cells) < width:
            reason = "a token with no tag; if tabs or spaces do not separate the columns, set data.separator"
            return Row(f"{source.name}:{number}", problem=reason)
        if not _is_tag(cells[tag_index].strip(), reading):
            return Row(f"{source.name}:{number}", problem=f"the tag column does not hold {TAG_FORMS}")
    return None


CONLL = Format("conll", read_conll, suffixes=(".conll",))
