"""Search with no reader: the passages of an index that suit a query best."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.cells import parse_cell
from raytrain.data.io.collection import PASSAGE
from raytrain.data.records import Column, Encoded, Record
from raytrain.metrics.ranking import rank_scores
from raytrain.tasks.core.library import Library, RankingOptions, document_key
from raytrain.tasks.core.parts import AssembledTask, Part
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.retrieval import Retrieval, RetrievalOptions

FILTER = Column("options.filter", ("filter",), required=False)


class PassageSearchOptions(RetrievalOptions, RankingOptions):
    """The options of the retriever, and how passages are found."""


class PassageParameters(Section):
    """What an HTTP request may set."""

    top_k: int | None = Field(default=None, ge=1, le=100)


@dataclasses.dataclass(frozen=True)
class PassageSearch(Retrieval, AssembledTask):
    """The task's model is the retriever. A record's `extra` is its filter."""

    Options = PassageSearchOptions
    options: PassageSearchOptions
    Parameters = PassageParameters
    properties = TaskProperties(
        scoring="documents are ranked by their best passage; nDCG with linear gains, as trec_eval",
        uses_pooler=False,
        exportable=False,
    )
    how_to_assemble = "A search is not trained. Train its retriever, and run `raytrain index`."

    library: Library | None = None

    def with_parts(self, folder: Path, open_part: Callable[[Path], Part]) -> Self:
        library = Library(folder, open_part)
        library.check(self.options)
        return dataclasses.replace(self, library=library)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return super().columns(reading, labelled) | {"filter": FILTER}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        assert self.library
        record = super().parse(cells, labelled)
        absent = any(gain and not self._passages_of(text).any() for text, gain in record.answer or ())
        mended = "a relevant text is no document of the index, so it counts as missed" if absent else None
        only = self.library.wanted_values(parse_cell(cells.get("filter")) or {})
        return dataclasses.replace(record, extra=only, mended=mended)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """Only queries are embedded. The index already has the passages of a collection."""
        items = super().encode([Record("" if each.extra == PASSAGE else each.text) for each in records])
        return [dataclasses.replace(item, record=record) for item, record in zip(items, records, strict=True)]

    def for_route(self, route: str) -> None:
        return None

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"passages": self.reply(item, outputs, PassageParameters())}

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Any) -> Any:
        assert self.library
        count = parameters.top_k or self.options.passages
        found = []
        for number, score in self.library.search(
            item.record.text, outputs[0][0], self.options, count, item.record.extra
        ):
            source, start, text = self.library[number]
            place = {"source": source, "start": start, "end": start + len(text)}
            found.append({"passage": text, "score": score} | place | self.library.columns_of(number))
        return found

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        """Return the query, and the key, the gain and the rank of each relevant document. 0 is the rank of a miss."""
        library, record = self.library, item.record
        assert library
        if record.extra == PASSAGE:
            return None
        numbers = [
            hit.number for hit in library.search(record.text, outputs[0][0], self.options, len(library), record.extra)
        ]
        _, firsts = np.unique(library.document_keys[numbers, 0], return_index=True)
        best_passages = np.array(numbers, dtype=int)[np.sort(firsts)]
        relevant = []
        for text, gain in record.answer:
            places = np.flatnonzero(self._passages_of(text)[best_passages])
            if gain:
                relevant.append([document_key(text), gain, int(places[0]) + 1 if len(places) else 0])
        return [document_key(f"{record.text} {record.extra}"), relevant]

    def settle(self, outcomes: list[Any]) -> list[Any]:
        """Records that have the same query and filter count as one."""
        by_query: dict[int, dict[int, tuple[float, float]]] = {}
        for query, relevant in filter(None, outcomes):
            by_query.setdefault(query, {}).update({key: (rank or np.inf, gain) for key, gain, rank in relevant})
        return [rank_scores(*np.array(list(own.values())).T) for own in by_query.values()]

    def _passages_of(self, document: str) -> np.ndarray:
        assert self.library
        return np.asarray((self.library.document_keys == document_key(document)).any(axis=1))
