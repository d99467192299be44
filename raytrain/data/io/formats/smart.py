"""The SMART format of the classic retrieval collections: `.I 12` opens a record, and `.T` or `.W` a field."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema

_MARKER = re.compile(r"\.(?:I[ \t]+(\S+)|([A-Z]))\s*")
_FIELDS = {"T": "title", "W": "text"}


def read_smart(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Rows have `id`, `title` and `text`."""
    where, parts, field, characters = "", defaultdict[str, list[str]](list), None, 0

    def finished() -> Iterator[Row]:
        if parts:
            yield Row(where, {name: " ".join(parts[name]) for name in ("id", *_FIELDS.values())})

    with source.open(reading.encoding) as stream:
        for number, line in limits.read_text_lines(stream, source.name):
            marker = _MARKER.fullmatch(line)
            if marker and marker[1]:
                yield from finished()
                where, parts, field, characters = f"{source.name}:{number}", defaultdict(list, id=[marker[1]]), None, 0
            elif not parts and line.strip():
                yield Row(f"{source.name}:{number}", note="passed over, as it is above the first .I")
            elif marker:
                field = _FIELDS.get(marker[2])
            elif field and (words := line.split()):
                parts[field].append(" ".join(words))
                if (characters := characters + len(line)) > limits.DOCUMENT_CHARACTERS:
                    raise limits.limit_error(where, "a record", limits.DOCUMENT_CHARACTERS)
    yield from finished()


SMART = Format("smart", read_smart)
