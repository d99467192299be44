"""Where predictions go, and in which format."""

import gzip
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raytrain.data.io.sources import suffix_of
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference import tables
from raytrain.inference.label_studio import PreAnnotations
from raytrain.storage import locate
from raytrain.storage.local import as_storage_error, atomic_write
from raytrain.storage.location import without_nan

File = str | os.PathLike[str]
Answer = dict[str, Any]
MakeEntry = Callable[[Record, Answer, Answer], Answer]
"""Given a record, its kept cells and its prediction, such a function returns what is written for it."""

FORMATS = ("jsonl", "csv", "tsv", "parquet", "label-studio")
_FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "label-studio",
}
_NOT_WRITTEN = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx?|pdf|html?|xml|ya?ml|md|arrow|feather|avro|orc|h5|hdf5|np[yz]|pkl|pickle|db|sqlite3?"
    r"|conllu?|iob|bio|ann|spacy|zip|tar|tgz|7z|bz2|xz|zst|lz4)"
)
# JSON leaves these as they are, but a terminal obeys them, or a reader ends a line at them, or they are not UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def texts_of(record: Record) -> Answer:
    """Return a record's text, and its second text if it has one, under the names that a job reads them by."""
    return {"text": record.text} if record.pair is None else {"text": record.text, "text_pair": record.pair}


def plain_entry(record: Record, kept: Answer, answer: Answer) -> Answer:
    """Return the kept cells and then the prediction. A cell named like a key of the prediction gets `input_`."""
    return {f"input_{name}" if name in answer else name: cell for name, cell in kept.items()} | answer


@dataclass(frozen=True)
class Output:
    """An output is a file, or the terminal, and the format in which predictions are written to it."""

    format: str
    path: Path | None
    """This is None if the predictions are to be printed."""
    pre_annotations: PreAnnotations

    @classmethod
    def named(
        cls, name: File | None, chosen: str | None, source: File, model: str, from_name: str, to_name: str
    ) -> Self:
        """Return the output in the `chosen` format, or else in the one that its name implies, or else in JSON Lines."""
        suffix = suffix_of(os.fspath(name or ""))
        if chosen is None and _NOT_WRITTEN.fullmatch(suffix):
            raise InputError(
                f"raytrain cannot write a {suffix} file. End the name in .jsonl, .csv, .tsv, .parquet or, "
                "for Label Studio, .json."
            )
        kind = (chosen or _FORMAT_OF_SUFFIX.get(suffix, "jsonl")).lower()
        if kind not in FORMATS:
            raise InputError(f"There is no format {chosen!r}. Choose from {', '.join(FORMATS)}.")
        path = _new_file(name, Path(source).expanduser()) if name is not None else None
        if kind == "parquet" and (path is None or _is_gzip(path)):
            raise InputError("Parquet needs a file of its own, which it compresses itself, such as -o out.parquet.")
        return cls(kind, path, PreAnnotations(model, from_name, to_name))

    def entry(self, record: Record, kept: Answer, answer: Answer) -> Answer:
        """Return what this format holds for one record."""
        if self.format == "label-studio":
            return self.pre_annotations.task_for(record, kept, answer)
        if self.format != "jsonl":  # a column has one type, and the input's cells need not
            kept = {name: tables.as_cell(cell) for name, cell in kept.items()}
        return plain_entry(record, kept, answer)

    def lines(self, entries: Iterable[Answer]) -> Iterator[str]:
        """Yield the text of any format but Parquet, a record at a time."""
        if self.format == "jsonl":
            return (f"{as_line(entry)}\n" for entry in entries)
        if self.format == "label-studio":
            return _array(entries)
        scratch = self.path.parent if self.path else None
        return tables.delimited(map(without_nan, entries), "," if self.format == "csv" else "\t", scratch)

    def write(self, entries: Iterable[Answer]) -> int:
        """Write the entries to the file and return how many there were. A failure writes nothing."""
        assert self.path
        count = 0

        def counted() -> Iterator[Answer]:
            nonlocal count
            for entry in entries:
                count += 1
                yield entry

        with as_storage_error("write", self.path), atomic_write(self.path) as draft:
            if self.format == "parquet":
                tables.write_parquet(counted(), draft)
            else:
                with draft.open("wb") as raw:
                    file = gzip.GzipFile("", "wb", 6, raw) if _is_gzip(self.path) else raw
                    with file:
                        file.writelines(line.encode() for line in self.lines(counted()))
        return count


def as_line(answer: Answer) -> str:
    """Return an entry as one line of JSON that is safe to show in a terminal."""
    return _UNSAFE.sub(lambda sign: f"\\u{ord(sign[0]):04x}", json.dumps(without_nan(answer), ensure_ascii=False))


def _array(entries: Iterable[Answer]) -> Iterator[str]:
    lines = map(as_line, entries)
    yield f"[{next(lines, '')}"
    yield from (f",\n{line}" for line in lines)
    yield "]\n"


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _new_file(name: File, source: Path) -> Path:
    target = locate(name)
    path = target.path
    if path is None:
        raise InputError(f"The output must be a local file, not {target}.")
    if path.is_dir() or (path.exists() and source.exists() and path.samefile(source)):
        raise InputError(f"The output {target} is a folder, or is the input itself. Name a new file.")
    if path.exists() and source.resolve() in path.resolve().parents:
        raise InputError(f"The output {target} is in the input folder, and would be read too. Name a file outside it.")
    return path
