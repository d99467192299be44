"""The SMART format of the classic retrieval collections: `.I 12` opens a record, and `.T` or `.W` a field."""

import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import Reading
from raytrain.data.records import Column, Row
from raytrain.data.sources import Source

_MARKER = re.compile(r"\.(?:I[ \t]+(\S+)|([A-Z]))\s*")
_FIELDS = {"T": "title", "W": "text"}


def read_smart(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    """Rows have `id`, `title` and `text`."""
    where, cells, field = "", dict[str, str](), None
    with source.open(reading.encoding) as stream:
        for number, line in enumerate(stream, 1):
            marker = _MARKER.fullmatch(line)
            if marker and marker[1]:
                yield from [Row(where, cells)] if cells else ()
                where, cells, field = f"{source.name}:{number}", {"id": marker[1], "title": "", "text": ""}, None
            elif not cells and line.strip():
                yield Row(f"{source.name}:{number}", note="passed over, as it is above the first .I")
            elif marker:
                field = _FIELDS.get(marker[2])
            elif field:
                cells[field] = " ".join([cells[field], *line.split()]).strip()
    yield from [Row(where, cells)] if cells else ()
