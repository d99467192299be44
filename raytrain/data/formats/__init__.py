"""One reader for each file format. Every row comes out: as cells, as a problem, or as a note."""

from collections.abc import Callable, Iterator, Sequence

from raytrain.config.data import Reading
from raytrain.data.formats.aligned import read_aligned
from raytrain.data.formats.conll import read_conll
from raytrain.data.formats.delimited import read_csv, read_tsv
from raytrain.data.formats.faults import naming_faults
from raytrain.data.formats.smart import read_smart
from raytrain.data.formats.structured import read_json, read_jsonl, read_parquet, read_squad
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
    "squad": read_squad,
    "smart": read_smart,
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
    name = "text" if source.partners else reading.format or default
    if name in ("text", None) and (reading.separator or reading.columns):
        name = "tsv"
    if name is None:
        raise InputError(
            f"Cannot tell the format of {source.name} from its name. Set data.format to one of {', '.join(_READERS)}, "
            "or, if it is not data, leave it out with a glob."
        )
    with naming_faults(source, reading):
        yield from (read_aligned if source.partners else _READERS[name])(source, reading, wanted)
