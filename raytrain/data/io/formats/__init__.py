"""One reader for each file format. Every row comes out: as cells, as a problem, or as a note."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from raytrain.config.data import Format, ReadOptions
from raytrain.data.io.formats.aligned import read_aligned
from raytrain.data.io.formats.annotations import TEXTS_ALONE, Need
from raytrain.data.io.formats.brat import read_brat
from raytrain.data.io.formats.conll import read_conll
from raytrain.data.io.formats.delimited import read_csv, read_tsv
from raytrain.data.io.formats.exports import TOOLS, as_export
from raytrain.data.io.formats.faults import naming_faults
from raytrain.data.io.formats.html import read_html
from raytrain.data.io.formats.pdf import read_pdf
from raytrain.data.io.formats.pubtator import is_pubtator, read_pubtator
from raytrain.data.io.formats.smart import read_smart
from raytrain.data.io.formats.structured import read_json, read_jsonl, read_parquet, read_squad
from raytrain.data.io.formats.text import read_text
from raytrain.data.io.formats.xlsx import read_xlsx
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row
from raytrain.errors import InputError

_READERS: dict[str, Callable[[Source, ReadOptions, Sequence[Column]], Iterator[Row]]] = {
    "csv": read_csv,
    "tsv": read_tsv,
    "parquet": read_parquet,
    "text": read_text,
    "conll": read_conll,
    "squad": read_squad,
    "smart": read_smart,
    "html": read_html,
    "pdf": read_pdf,
}

FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
    ".conll": "conll",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".pdf": "pdf",
}

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_BESIDE_BRAT = (".ann", ".conf")


def read_rows(
    source: Source, default: str | None, reading: ReadOptions, wanted: Sequence[Column], need: Need = TEXTS_ALONE
) -> Iterator[Row]:
    """The rows of an annotation tool's export are `Annotated`."""
    with naming_faults(source, reading):
        name = _format_of(source, default, reading, need)
        if name == "brat":
            yield from _read_brat_folder(source, reading, need)
        elif source.partners:
            yield from read_aligned(source, reading, wanted)
        elif name == "xlsx":
            yield from read_xlsx(source, reading, wanted, need)
        elif name in TOOLS or name in ("json", "jsonl"):
            is_lines = name == "jsonl" or (name in TOOLS and default == "jsonl" and not _is_array(source, reading))
            yield from as_export(
                (read_jsonl if is_lines else read_json)(source, reading, wanted), source, reading, need
            )
        else:
            yield from _read_by_shape(source, name, reading, wanted, need)


def _format_of(source: Source, default: str | None, reading: ReadOptions, need: Need) -> str:
    if source.partners:
        return "brat" if need.takes_spans and source.partners[0].suffix == ".ann" else "text"
    if source.suffix in _SPREADSHEETS and reading.format != "xlsx" and _is_binary(source):
        if source.suffix not in FORMAT_OF_SUFFIX:
            raise InputError(f"{source.name} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV.")
        if reading.format:
            raise InputError(f"{source.name} is an Excel workbook, not {reading.format}. Remove data.format.")
    if source.suffix == ".ann" and not source.is_brat and reading.format in (None, "brat"):
        raise InputError(f"{source.name} has brat's annotations, but the .txt file of the same name is missing.")
    if reading.format:
        name: str | None = reading.format
    elif source.is_brat and (source.suffix in _BESIDE_BRAT or (source.suffix == ".txt" and need.kind != "text")):
        name = "brat"
    else:
        name = default
    if name in ("text", None) and (reading.separator or reading.columns):
        return "tsv"
    if name is None and is_pubtator(source, "latin-1"):
        return "pubtator"
    if name is None:
        raise InputError(
            f"Cannot tell the format of {source.name} from its name. Set data.format to one of "
            f"{', '.join(get_args(Format))}, or, if it is not data, leave it out with a glob."
        )
    return name


def _is_array(source: Source, reading: ReadOptions) -> bool:
    with source.open(reading.encoding) as stream:
        return stream.read(100).lstrip().startswith("[")


def _is_binary(source: Source) -> bool:
    """Programs also save plain tables under a spreadsheet's extension."""
    with source.open("latin-1") as stream:
        return stream.read(4) in ("PK\x03\x04", "\xd0\xcf\x11\xe0")


def _read_brat_folder(source: Source, reading: ReadOptions, need: Need) -> Iterator[Row]:
    if source.suffix not in _BESIDE_BRAT:
        if not (source.is_brat or source.partners):
            _refuse_half_of_brat(source, need)
        yield from read_brat(source, source.partners[0] if source.partners else source.standoff, reading)


def _refuse_half_of_brat(source: Source, need: Need) -> None:
    """The `.ann` file was not listed, so a change to it would not be noticed."""
    if need.takes_spans and need.answers and source.path.with_suffix(".ann").is_file():
        raise InputError(f"{source.name} has brat's annotations beside it. Name the folder, or the .ann files.")


def _read_by_shape(
    source: Source, name: str, reading: ReadOptions, wanted: Sequence[Column], need: Need
) -> Iterator[Row]:
    """PubTator goes by the extensions of plain text and of CoNLL."""
    if name in ("text", "conll") and not reading.format:
        if source.suffix == ".txt" and reading.rules != 1:
            _refuse_half_of_brat(source, need)
        if is_pubtator(source, reading.encoding):
            # The first release took it for lines of text, as pretraining still does, and refused it for entities.
            if (need.takes_spans and need.answers) or (need.kind != "text" and reading.rules != 1):
                name = "pubtator"
            else:
                advice = "Set data.format: pubtator to read its articles."
                yield Row(source.name, note=f"read as plain text, though it is in PubTator's form. {advice}")
    yield from read_pubtator(source, reading) if name == "pubtator" else _READERS[name](source, reading, wanted)
