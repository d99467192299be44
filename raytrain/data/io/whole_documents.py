"""Reading papers and policies as whole documents, each with what to cite it as."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, read_rows
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import find_sources
from raytrain.data.records import BadRow, Column, Row, as_text
from raytrain.data.sentences import sentence_spans
from raytrain.storage import locate, store_of

_LONGEST_HEADING = 300
_TITLE = Column("data.text", ("title",), required=False)
_NAME = Column("data.text", ("title", "document_id", "id"), required=False)


class Document(NamedTuple):
    """One file, or one record of a file."""

    citation: str
    """Its file, and the title, the id or the place of a record."""
    title: str
    """Its cell of that name, or else its first line if that looks like one. It may be empty."""
    text: str
    cells: Mapping[str, str] = MappingProxyType({})
    """Its cells in the columns that were asked for."""


def read_documents(
    paths: Sequence[str], reading: ReadOptions, report: ReadReport, root: str | None = None, keep: Sequence[Column] = ()
) -> Iterator[Document]:
    """Yield each distinct document that has any text. SQuAD's form gives its contexts."""
    column = Column.named("data.text", reading.text, "text", "context", "abstract", "contents")
    whole = reading.model_copy(update={"unit": reading.unit or "file"})
    seen = set()
    for path in paths:
        start = root or path
        folder = f"{locate(start)}/" if "://" not in start or store_of(start) else ""
        for source in find_sources([path], root):
            is_within = folder and source.name.startswith(folder)
            file = source.name.removeprefix(folder) if is_within else source.place["file"]
            default = "squad" if source.suffix == ".json" else FORMAT_OF_SUFFIX.get(source.suffix)
            for row in read_rows(
                source, default, ReadOptions() if source.is_stage_output else whole, [column, _NAME, *keep]
            ):
                try:
                    if row.problem or (row.cells and column.find(row.cells) is None):
                        raise BadRow(row.problem or column.absent_from(row.cells))
                    cells = {each.names[0]: _kept_cell(row, each) for each in keep}
                    text = as_text(column.find(row.cells), required=False)
                    name = as_text(_NAME.find(row.cells), "title", required=False)
                except BadRow as reason:
                    report.add(Row(row.where, problem=str(reason)))
                    continue
                key = hashlib.sha256("\0".join([text, *cells.values()]).encode()).digest()
                if text.strip() and key not in seen:
                    seen.add(key)
                    place = row.where.removeprefix(source.name) if "file" not in row.cells or reading.unit else ""
                    title = name if _TITLE.find(row.cells) else _heading_of(text)
                    yield Document(f"{file}: {name}" if name else file + place, title.strip(), text, cells)
    report.refuse_bad_rows(reading)


def _kept_cell(row: Row, column: Column) -> str:
    value = column.find(row.cells)
    if value is None and row.cells and column.find(dict.fromkeys(row.cells, "")) is None:
        raise BadRow(column.absent_from(row.cells))
    return as_text(value, f"cell of {column.key}", required=False).strip()


def _heading_of(text: str) -> str:
    """A first line is a heading if it is short, more text follows it, and it is not a paragraph of statements."""
    line, _, rest = (part.strip() for part in text.strip().partition("\n"))
    is_a_paragraph = line.endswith(".") and (len(sentence_spans(line[:_LONGEST_HEADING])) > 1 or len(line) > 100)
    return line if rest and len(line) <= _LONGEST_HEADING and not is_a_paragraph else ""
