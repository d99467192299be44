"""Plain text: one record for each line, paragraph or file."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import LINE_END, Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema

_RECORD_ENDS = {"line": LINE_END, "paragraph": re.compile(rb"\n[ \t\r]*\n")}


def read_text(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield rows with `text`, `file` and `folder`. A file that was found in a folder also has that as its `label`."""
    shared = path_cells(source, wanted)
    if source.listed:
        shared = shared | {"label": source.place["folder"]}
    for number, text in _units(source, reading, keep_line_ends=wanted[0].holds == "document"):
        where = f"{source.name}:{number}"
        if len(text) > limits.DOCUMENT_CHARACTERS:
            advice = "Set data.unit to line or paragraph, or break the text up."
            raise limits.limit_error(where, "a record", limits.DOCUMENT_CHARACTERS, advice=advice)
        yield Row(where, {"text": text, wanted[0].names[0]: text} | shared)


def path_cells(source: Source, wanted: Sequence[Column]) -> dict[str, str]:
    """Return the cells `file` and `folder`.

    `file` is the path within the folder or the glob, unless a key of `data` names it as a column, such as the label or
    the group. Then it is the bare name.
    """
    place = source.place
    in_the_job = any(column.key.startswith("data.") and column.find({"file": ""}) is not None for column in wanted)
    return place if in_the_job else place | {"file": source.within or place["file"]}


def _units(source: Source, reading: ReadOptions, keep_line_ends: bool) -> Iterator[tuple[int, str]]:
    """Yield each line, paragraph or file with its first line's number. One that is over the limit is cut soon after."""
    unit = source.unit(reading.unit)
    limit = limits.DOCUMENT_CHARACTERS
    with source.open(reading.encoding, newline="" if keep_line_ends and unit == "file" else None) as stream:
        if unit == "file":
            yield 1, stream.read(limit + 1)
            return
        lines = limits.read_text_lines(stream, source.name, "Break the text up.")
        for has_text, group in itertools.groupby(lines, key=lambda numbered: bool(numbered[1].strip())):
            if has_text and unit == "line":
                yield from ((number, line.removesuffix("\n")) for number, line in group)
            elif has_text:
                paragraph = io.StringIO()
                first = 0
                for number, line in group:
                    first = first or number
                    paragraph.write(line)
                    if paragraph.tell() > limit + 1:
                        break
                yield first, paragraph.getvalue().removesuffix("\n")


def _record_end(source: Source, reading: ReadOptions) -> re.Pattern[bytes] | None:
    return _RECORD_ENDS.get(source.unit(reading.unit))


TEXT = Format("text", read_text, suffixes=(".txt", ".md"), record_end=_record_end)
