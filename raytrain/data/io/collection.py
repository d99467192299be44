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
"""The `extra` of a record that is only there to be searched."""

_TEXT = Column("data.collection", ("text", "contents", "query", "abstract"))
_ID = Column("data.collection", ("_id", "id", "doc_id", "docid", "query_id", "qid"))
_TITLE = Column("data.collection", ("title",), required=False)
_HEADINGS = (
    r"(q|query|topic)[-_ ]?(id)?",
    r"(d|p|doc|document|corpus|passage)[-_ ]?(id|no)?",
    r"score|rel|relevance|grade|label",
)


def tables_of(reading: ReadOptions, *names: str) -> list[Source]:
    """The files of `corpus`, of `queries`, or of both."""
    paths = [path for name in names for path in getattr(reading.collection, name, ())]
    return find_sources(paths, reading.root if isinstance(reading, Data) else None)


def passages_of(reading: ReadOptions) -> Iterator[Record]:
    """What every held-out query is ranked against."""
    return (Record(text, extra=PASSAGE) for text in _texts(reading, "corpus").values() if text)


def read_judgements(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """A row for each query that has a relevant passage: its text, and a list of their `text` and `gain`."""
    assert reading.collection
    corpus, queries = _texts(reading, "corpus"), _texts(reading, "queries")
    if reading.collection.by_position:
        queries = {str(number): text for number, text in enumerate(queries.values(), 1)}
    relevant: dict[str, dict[str, Any]] = defaultdict(dict)
    first_lines: dict[str, str] = {}
    for row in _judgements(source, reading):
        if not row.cells:
            yield row
            continue
        query, passage, grade = row.cells.values()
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
    """Lines of `query passage grade`, unless a header orders them. TREC's have an idle column after the query."""
    started, places = False, None
    with explaining_read_errors(source, reading), source.open(reading.encoding) as stream:
        for number, line in limits.read_text_lines(stream, source.name):
            where, cells = f"{source.name}:{number}", re.findall(r"[^\t\n]+" if "\t" in line else r"[^\s,;]+", line)
            if not (cells := [cell.strip('" ') for cell in cells if cell.strip('" ')]):
                continue
            if not started and (places := _places_in_header(cells)):
                started = True
                continue
            fits = len(cells) > max(places) if places else len(cells) in (3, 4)
            query, passage, grade = (cells[place] for place in places or (0, -2, -1)) if fits else ("", "", "")
            if re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d{1,2})?", grade):
                started = True
                yield Row(where, {"query": _plain(query), "passage": _plain(passage), "grade": float(grade)})
            elif started:
                yield Row(where, problem="expected a query's id, a passage's id and a grade")
            else:
                yield Row(where, note="passed over, as it is not a query's id, a passage's id and a grade")


def _places_in_header(cells: list[str]) -> list[int] | None:
    found = [[n for n, cell in enumerate(cells) if re.fullmatch(name, cell, re.IGNORECASE)] for name in _HEADINGS]
    return [own[0] for own in found] if all(found) else None


def _texts(reading: ReadOptions, name: str) -> dict[str, str]:
    """By id. A title goes before its text."""
    texts: dict[str, str] = {}
    for source in tables_of(reading, name):
        assert reading.collection
        own = ReadOptions(format=reading.collection.format, encoding=reading.encoding)
        if not (own.format or source.suffix in FORMAT_OF_SUFFIX):
            raise InputError(f"Cannot tell the format of {source.name} from its name. Set data.collection.format.")
        for row in read_rows(source, FORMAT_OF_SUFFIX.get(source.suffix), own, [_TEXT, _ID, _TITLE]):
            if row.note:
                continue
            try:
                if row.problem or _ID.find(row.cells) is None or _TEXT.find(row.cells) is None:
                    raise BadRow(row.problem or f"each record of data.collection.{name} needs an id and a text")
                text, title = (as_text(each.find(row.cells), required=False).strip() for each in (_TEXT, _TITLE))
                if (key := _plain(as_text(_ID.find(row.cells), "id"))) in texts:
                    raise BadRow("an earlier record has this id")
            except BadRow as reason:
                raise InputError(f"{row.where}: {reason}.") from None
            texts[key] = text if text.startswith(title) else f"{title} {text}".strip()
            if len(texts) > MAX_PASSAGES:
                raise InputError(f"data.collection.{name} has over {MAX_PASSAGES:,} records, which is the limit.")
    return texts


def _plain(name: str) -> str:
    """007 and 7 are one id."""
    return re.sub(r"^0+(?=\d+$)", "", name.strip())
