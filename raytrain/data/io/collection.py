"""A retrieval collection, as BEIR and TREC lay one out: passages, queries, and judgements that join them by id."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, limits, read_rows
from raytrain.data.io.formats.read_errors import explaining_read_errors
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.records import BadRow, Column, Record, Row, as_text
from raytrain.errors import InputError

MAX_PASSAGES = 200_000
PASSAGE = "passage"
"""A record that is only there to be searched has this as its `extra`."""

_TEXT = Column("data.collection", ("text", "contents", "query", "abstract"))
_ID = Column("data.collection", ("_id", "id", "doc_id", "docid", "query_id", "qid"))
_TITLE = Column("data.collection", ("title",), required=False)
_HEADINGS = (
    r"(q|query|topic)[-_ ]?(id)?",
    r"(d|p|doc|document|corpus|passage)[-_ ]?(id|no)?",
    r"score|rel|relevance|grade|label",
)


def collection_sources(reading: ReadOptions, *names: str) -> list[Source]:
    """Return the files that the named keys of `data.collection` list: `corpus`, `queries` or both."""
    paths = [path for name in names for path in getattr(reading.collection, name, ())]
    return find_sources(paths, reading.root if isinstance(reading, Data) else None)


def passages_of(reading: ReadOptions) -> Iterator[Record]:
    """Return the passages that every held-out query is ranked against."""
    return (Record(text, extra=PASSAGE) for text in _texts_by_id(reading, "corpus").values() if text)


def read_judgements(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """Yield a row for each query that has relevant passages: its text, and a list of their `text` and `gain`."""
    assert reading.collection
    corpus = _texts_by_id(reading, "corpus")
    queries = _texts_by_id(reading, "queries")
    if reading.collection.by_position:
        queries = {str(number): text for number, text in enumerate(queries.values(), 1)}
    relevant: dict[str, dict[str, Any]] = defaultdict(dict)
    first_lines: dict[str, str] = {}
    for row in _judgements(source, reading):
        if not row.cells:
            yield row
            continue
        query, passage, grade = row.cells["query"], row.cells["passage"], row.cells["grade"]
        gain = reading.collection.gains.get(grade, grade)
        if query not in queries:
            advice = "if judgements count the queries, set data.collection.by_position"
            yield Row(row.where, problem=f"no query has this id; {advice}")
        elif passage not in corpus:
            yield Row(row.where, problem="no passage has this id")
        elif gain > 0 and not corpus[passage]:
            yield Row(row.where, note="passed over, as that passage is empty")
        elif gain > 0:
            first_lines.setdefault(query, row.where)
            relevant[query][passage] = {"text": corpus[passage], "gain": gain}
    for query, passages in relevant.items():
        cells = zip(wanted, (queries[query], list(passages.values())), strict=False)
        yield Row(first_lines[query], {column.names[0]: cell for column, cell in cells})


def _judgements(source: Source, reading: ReadOptions) -> Iterator[Row]:
    """Read lines of `query passage grade`, in that order unless a header gives another.

    TREC's files have an unused column after the query.
    """
    started = False
    indices = None
    with explaining_read_errors(source, reading), source.open(reading.encoding) as stream:
        for number, line in limits.read_text_lines(stream, source.name):
            where = f"{source.name}:{number}"
            cells = re.findall(r"[^\t\n]+" if "\t" in line else r"[^\s,;]+", line)
            cells = [cell.strip('" ') for cell in cells if cell.strip('" ')]
            if not cells:
                continue
            if not started:
                indices = _indices_in_header(cells)
                if indices:
                    started = True
                    continue
            query = passage = grade = ""
            if indices and len(cells) > max(indices):
                query, passage, grade = (cells[index] for index in indices)
            elif not indices and len(cells) in (3, 4):
                query, *_, passage, grade = cells
            if re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d{1,2})?", grade):
                started = True
                ids = {"query": _normalize_id(query), "passage": _normalize_id(passage)}
                yield Row(where, {**ids, "grade": float(grade)})
            elif started:
                yield Row(where, problem="expected a query's id, a passage's id and a grade")
            else:
                yield Row(where, note="passed over, as it is not a query's id, a passage's id and a grade")


def _indices_in_header(cells: list[str]) -> list[int] | None:
    """Return the columns of the query, the passage and the grade, or None if this line is not a header."""
    indices = []
    for heading in _HEADINGS:
        matching = [index for index, cell in enumerate(cells) if re.fullmatch(heading, cell, re.IGNORECASE)]
        if not matching:
            return None
        indices.append(matching[0])
    return indices


def _texts_by_id(reading: ReadOptions, name: str) -> dict[str, str]:
    """Read the `corpus` or the `queries`. A record's title is put before its text."""
    texts: dict[str, str] = {}
    for source in collection_sources(reading, name):
        assert reading.collection
        file_reading = ReadOptions(format=reading.collection.format, encoding=reading.encoding)
        if not (file_reading.format or source.suffix in FORMAT_OF_SUFFIX):
            raise InputError(f"Cannot tell the format of {source.name} from its name. Set data.collection.format.")
        for row in read_rows(source, FORMAT_OF_SUFFIX.get(source.suffix), file_reading, [_TEXT, _ID, _TITLE]):
            if row.note:
                continue
            try:
                if row.problem or _ID.find(row.cells) is None or _TEXT.find(row.cells) is None:
                    raise BadRow(row.problem or f"each record of data.collection.{name} needs an id and a text")
                text = as_text(_TEXT.find(row.cells), required=False).strip()
                title = as_text(_TITLE.find(row.cells), required=False).strip()
                key = _normalize_id(as_text(_ID.find(row.cells), "id"))
                if key in texts:
                    raise BadRow("an earlier record has this id")
            except BadRow as reason:
                raise InputError(f"{row.where}: {reason}.") from None
            texts[key] = text if text.startswith(title) else f"{title} {text}".strip()
            if len(texts) > MAX_PASSAGES:
                raise InputError(f"data.collection.{name} has over {MAX_PASSAGES:,} records, which is the limit.")
    return texts


def _normalize_id(name: str) -> str:
    """Drop a number's leading zeros, so that 007 and 7 are one id."""
    return re.sub(r"^0+(?=\d+$)", "", name.strip())
