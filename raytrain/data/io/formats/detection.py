"""Choosing the format of a file, from the job's settings, the file's name and its content.

A new format needs nothing here. The rules that name a format are for files whose extension misleads: brat and PubTator
both use `.txt`, and plain tables are often saved as `.xls`.
"""

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import brat, pubtator
from raytrain.data.io.formats.registry import FORMAT_OF_SUFFIX, FORMATS, Format, format_named
from raytrain.data.io.sources import Source
from raytrain.data.records import TaskSchema
from raytrain.errors import InputError

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_PUBTATOR_AS_TEXT = (
    "read as plain text, though it is in PubTator's form. Set data.format: pubtator to read its articles."
)


def detect_format(
    source: Source, default: str | None, reading: ReadOptions, schema: TaskSchema
) -> tuple[Format, str | None]:
    """Return the format to read a file in, and a note for the user if it looks like another."""
    if source.partners:
        is_brat = schema.takes_spans and source.partners[0].suffix == ".ann"
        return FORMATS["brat" if is_brat else "text"], None
    _refuse_unreadable_spreadsheet(source, reading)
    name = _format_name(source, default, reading, schema)
    if name in ("text", "conll") and not reading.format:
        if source.suffix == ".txt" and reading.rules != 1:
            brat.refuse_unlisted_annotations(source, schema)
        if pubtator.is_pubtator(source, reading.encoding):
            # The first release took it for lines of text, as pretraining still does, and refused it for entities.
            if (schema.takes_spans and schema.answers) or (schema.kind != "text" and reading.rules != 1):
                return pubtator.PUBTATOR, None
            return FORMATS[name], _PUBTATOR_AS_TEXT
    return format_named(name), None


def _format_name(source: Source, default: str | None, reading: ReadOptions, schema: TaskSchema) -> str:
    if source.suffix == ".ann" and not source.is_brat and reading.format in (None, "brat"):
        raise InputError(f"{source.name} has brat's annotations, but the .txt file of the same name is missing.")
    name = default
    if reading.format:
        name = reading.format
    elif brat.belongs_to_brat(source, schema):
        name = "brat"
    if name in ("text", None) and (reading.separator or reading.columns):
        return "tsv"
    if name is not None:
        return name
    for candidate in FORMATS.values():
        if candidate.recognizes and candidate.recognizes(source):
            return candidate.name
    raise InputError(
        f"Cannot tell the format of {source.name} from its name. Set data.format to one of "
        f"{', '.join(FORMATS)}, or, if it is not data, leave it out with a glob."
    )


def _refuse_unreadable_spreadsheet(source: Source, reading: ReadOptions) -> None:
    if source.suffix not in _SPREADSHEET_SUFFIXES or reading.format == "xlsx" or not _is_binary(source):
        return
    if source.suffix not in FORMAT_OF_SUFFIX:
        raise InputError(f"{source.name} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV.")
    if reading.format not in (None, FORMAT_OF_SUFFIX[source.suffix]):
        raise InputError(f"{source.name} is an Excel workbook, not {reading.format}. Remove data.format.")


def _is_binary(source: Source) -> bool:
    """Return whether the file is a ZIP archive or a compound file, rather than a plain table."""
    with source.open("latin-1") as stream:
        return stream.read(4) in ("PK\x03\x04", "\xd0\xcf\x11\xe0")
