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
    """Rows have `text`, `file` and `folder`. For a file that was found in a folder, that is also its `label`."""
    about = place_of(source, wanted) | ({"label": source.place["folder"]} if source.listed else {})
    for number, text in _units(source, reading, as_stored=wanted[0].holds == "document"):
        if len(text) > limits.DOCUMENT_CHARACTERS:
            advice = "Set data.unit to line or paragraph, or break the text up."
            raise limits.limit_error(f"{source.name}:{number}", "a record", limits.DOCUMENT_CHARACTERS, advice=advice)
        yield Row(f"{source.name}:{number}", {"text": text, wanted[0].names[0]: text} | about)


def place_of(source: Source, wanted: Sequence[Column]) -> dict[str, str]:
    """`file` is the path within the folder or the glob. As a job's label or group it is the bare name."""
    place = source.place
    in_the_job = any(column.key.startswith("data.") and column.find({"file": ""}) is not None for column in wanted)
    return place if in_the_job else place | {"file": source.within or place["file"]}


def _units(source: Source, reading: ReadOptions, as_stored: bool) -> Iterator[tuple[int, str]]:
    """A unit that is over the limit is cut soon after it."""
    unit, most = source.unit(reading.unit), limits.DOCUMENT_CHARACTERS
    with source.open(reading.encoding, newline="" if as_stored and unit == "file" else None) as stream:
        if unit == "file":
            yield 1, stream.read(most + 1)
            return
        lines = limits.read_text_lines(stream, source.name, "Break the text up.")
        for filled, run in itertools.groupby(lines, key=lambda numbered: bool(numbered[1].strip())):
            if filled and unit == "line":
                yield from ((number, line.removesuffix("\n")) for number, line in run)
            elif filled:
                paragraph, first = io.StringIO(), 0
                for number, line in run:
                    first = first or number
                    paragraph.write(line)
                    if paragraph.tell() > most + 1:
                        break
                yield first, paragraph.getvalue().removesuffix("\n")


def _record_end(source: Source, reading: ReadOptions) -> re.Pattern[bytes] | None:
    return _RECORD_ENDS.get(source.unit(reading.unit))


TEXT = Format("text", read_text, suffixes=(".txt", ".md"), record_end=_record_end)
