"""One reader for each file format. Every row comes out: as cells, as a problem, or as a note."""

import zlib
from collections.abc import Callable, Iterator, Sequence

from raytrain.config.job import Reading
from raytrain.data.formats.conll import read_conll
from raytrain.data.formats.delimited import read_csv, read_tsv
from raytrain.data.formats.structured import read_json, read_jsonl, read_parquet
from raytrain.data.formats.text import read_text
from raytrain.data.records import Column, Row
from raytrain.data.sources import Source
from raytrain.errors import InputError

_READERS: dict[str, Callable[[Source, Reading, Sequence[Column]], Iterator[Row]]] = {
    "csv": read_csv,
    "tsv": read_tsv,
    "jsonl": read_jsonl,
    "json": read_json,
    "parquet": read_parquet,
    "text": read_text,
    "conll": read_conll,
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
}


def read_rows(source: Source, default: str | None, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    name = reading.format or default
    if name in ("text", None) and (reading.separator or reading.columns):
        name = "tsv"
    if name is None:
        raise InputError(
            f"Cannot tell the format of {source.name} from its name. Set data.format to one of {', '.join(_READERS)}, "
            "or, if it is not data, leave it out with a glob."
        )
    try:
        yield from _READERS[name](source, reading, wanted)
    except UnicodeError:
        raise InputError(
            f"{source.name} is not {reading.encoding} text. Set data.encoding to what it was saved in: "
            "often latin-1 or cp1252, or utf-16 for Excel's Unicode text."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {source.name}: {getattr(error, 'strerror', None) or error}.") from None
