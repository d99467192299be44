"""File formats. Each is a module of this package that declares a `Format`, and one line in `BUILT_IN`.

To add a format, write its reader and declare it. This `fasttext.py` reads lines such as `__label__spam Buy now`:

    def read_fasttext(source, reading, wanted, schema):
        with source.open(reading.encoding) as stream:
            for number, line in limits.read_text_lines(stream, source.name):
                where = f"{source.name}:{number}"
                label, _, text = line.strip().partition(" ")
                if label.startswith("__label__"):
                    yield Row(where, {"text": text, "label": label.removeprefix("__label__")})
                elif label:
                    yield Row(where, problem="the line does not start with __label__")

    FASTTEXT = Format("fasttext", read_fasttext, suffixes=(".ft",), record_end=lambda source, reading: LINE_END)

Then add `"fasttext:FASTTEXT"` to `BUILT_IN`. Every command now reads `.ft` and `.ft.gz` files, and any other file with
`data.format: fasttext`. Add it to the tables in `docs/data.md` and `docs/job-file.md` too.

A reader accounts for every row. It yields the row's cells, or a `problem` if the row cannot be used, or a `note` if it
is not data. Cells are text, or lists and mappings of text. A problem never quotes the row, since it ends up in logs.
If the whole file is unusable, the reader raises `InputError`; errors of the disk and of the encoding are explained
for it. `limits` keeps a huge line from filling the memory.

Most readers can ignore `wanted` and `schema`. `wanted` lists the columns that the task will look up, with the text
first, which helps to find a header. `schema` says what kind of answer the task learns. `Format` describes the rest.
"""

import pkgutil
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.aligned import read_aligned
from raytrain.data.io.formats.detection import detect_format
from raytrain.data.io.formats.exports import with_annotations
from raytrain.data.io.formats.read_errors import explaining_read_errors
from raytrain.data.io.formats.registry import FORMAT_OF_SUFFIX, check_formats, register
from raytrain.data.io.sources import Source
from raytrain.data.records import TEXT_ONLY, Column, Row, TaskSchema

__all__ = ["FORMAT_OF_SUFFIX", "check_formats", "read_rows"]

BUILT_IN = (
    "delimited:CSV",
    "delimited:TSV",
    "json_files:JSONL",
    "json_files:JSON",
    "parquet:PARQUET",
    "text:TEXT",
    "conll:CONLL",
    "squad:SQUAD",
    "bioasq:BIOASQ",
    "smart:SMART",
    "xlsx:XLSX",
    "html:HTML",
    "pdf:PDF",
    "label_page:LABEL_PAGE",
    "prodigy:PRODIGY",
    "label_studio:LABEL_STUDIO",
    "doccano:DOCCANO",
    "brat:BRAT",
    "pubtator:PUBTATOR",
)
"""Each format as `module:NAME`. If several recognise a file by its content, the first of them reads it."""

for _entry in BUILT_IN:
    register(pkgutil.resolve_name(f"{__name__}.{_entry}"))


def read_rows(
    source: Source, default: str | None, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema = TEXT_ONLY
) -> Iterator[Row]:
    """Yield the rows of a file in any format. Those of an annotation tool's export are `Annotated`.

    `default` names the format that the task expects of a file with this extension.
    """
    with explaining_read_errors(source, reading):
        file_format, note = detect_format(source, default, reading, schema)
        if note:
            yield Row(source.name, note=note)
        if source.partners and file_format.name == "text":
            yield from read_aligned(source, reading, wanted)
        elif file_format.may_be_export or file_format.tool:
            yield from with_annotations(file_format.read(source, reading, wanted, schema), source, reading, schema)
        else:
            yield from file_format.read(source, reading, wanted, schema)
