"""The SMART format of the classic retrieval collections: `.I 12` opens a record, and `.T` or `.W` a field."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema

_MARKER = re.compile(r"\.(?:I[ \t]+(?P<id>\S+)|(?P<field>[A-Z]))\s*")
_FIELDS = {"T": "title", "W": "text"}


def read_smart(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield a row with `id`, `title` and `text` for each record."""
    where = ""
    lines_by_field: dict[str, list[str]] = defaultdict(list)
    field = None
    characters = 0
    with source.open(reading.encoding) as stream:
        for number, line in limits.read_text_lines(stream, source.name):
            marker = _MARKER.fullmatch(line)
            if marker and marker["id"]:
                if lines_by_field:
                    yield _row(where, lines_by_field)
                where = f"{source.name}:{number}"
                lines_by_field = defaultdict(list, id=[marker["id"]])
                field = None
                characters = 0
            elif not lines_by_field and line.strip():
                yield Row(f"{source.name}:{number}", note="passed over, as it is above the first .I")
            elif marker:
                field = _FIELDS.get(marker["field"])
            elif field and line.strip():
                lines_by_field[field].append(" ".join(line.split()))
                characters += len(line)
                if characters > limits.DOCUMENT_CHARACTERS:
                    raise limits.limit_error(where, "a record", limits.DOCUMENT_CHARACTERS)
    if lines_by_field:
        yield _row(where, lines_by_field)


def _row(where: str, lines_by_field: dict[str, list[str]]) -> Row:
    return Row(where, {name: " ".join(lines_by_field[name]) for name in ("id", *_FIELDS.values())})


SMART = Format("smart", read_smart)
