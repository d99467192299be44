"""The passages that a search looks through, and their ranking by vectors, by keywords and by a cross-encoder."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import bm25s
import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue

from raytrain.config.section import Section
from raytrain.data.keywords import Keywords
from raytrain.data.labels import comparable_values
from raytrain.data.records import BadRow, Record, fold
from raytrain.errors import InputError
from raytrain.metrics.ranking import ranks_of
from raytrain.tasks.core.parts import Part

FOLDER = "library"
"""The subfolder that holds the passages, their keyword index and, beside a reader, the retriever."""
RERANKER = "reranker"
FILE = "passages.arrow"

_KEYWORDS = "keywords"
_KEPT = "kept."
_FUSION_OFFSET = 60
"""The constant of reciprocal rank fusion (Cormack, Clarke and Büttcher, 2009)."""


class RankingOptions(Section):
    """How passages are found."""

    passages: int = Field(default=5, ge=1, le=100)
    """How many passages are returned, or read."""
    ranking: Literal["dense", "keywords", "hybrid"] = "dense"
    """`raytrain index` sets `hybrid`. An index of the first release has no keywords."""
    language: str = "english"
    """Whose stemmer and stop words the keywords were made with."""
    rerank: int = Field(default=30, ge=0, le=1000)
    """How many of the best passages the cross-encoder puts in order, if the index has one."""
    filter: dict[str, JsonValue] = Field(default_factory=dict)
    """For some kept columns, the value or the values that a passage's document must have."""


class Passage(NamedTuple):
    """A part of a document, which starts at the document's character `start`."""

    source: str
    start: int
    text: str


class Hit(NamedTuple):
    """A passage that was found."""

    number: int
    score: float
    """A cosine, a BM25 score, a sum of reciprocal ranks or a cross-encoder's logit."""


class Library:
    """An exact index: a query is compared with every passage."""

    def __init__(self, folder: Path, open_part: Callable[[Path], Part]) -> None:
        self._folder = folder / FOLDER
        try:
            with pa.memory_map(str(self._folder / FILE)) as file:
                self._table = pa.ipc.open_file(file).read_all()
        except (OSError, pa.ArrowException):
            raise InputError(f"{folder} has no readable {FOLDER}/{FILE}. Make one with `raytrain index`.") from None
        self._vectors = self._table["vector"].combine_chunks().values.to_numpy().reshape(len(self._table), -1)
        self._kept = [name.removeprefix(_KEPT) for name in self._table.column_names if name.startswith(_KEPT)]
        self.reranker = open_part(folder / RERANKER) if (folder / RERANKER).is_dir() else None

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, number: int) -> Passage:
        return Passage(*(self._table[name][number].as_py() for name in Passage._fields))

    def columns_of(self, number: int) -> dict[str, Any]:
        """Return what a result says of its document's kept columns."""
        cells = {name: self._table[_KEPT + name][number].as_py() for name in self._kept}
        return {"columns": cells} if cells else {}

    @functools.cached_property
    def document_keys(self) -> np.ndarray:
        """For each passage, the `document_key` of its document's text, and that of its title and text."""
        return np.column_stack([self._table[name].to_numpy() for name in ("document", "titled")])

    def check(self, options: RankingOptions) -> None:
        """Raise `InputError` if this index cannot be searched with these options."""
        if options.ranking != "dense":
            if not (self._folder / _KEYWORDS).is_dir():
                raise InputError("This index has no keywords. Make it again with `raytrain index`.")
            if self._table.schema.metadata[b"language"].decode() != options.language.lower():
                raise InputError("options.language is fixed when an index is made. Make it again with that language.")
        try:
            self.wanted_values(options.filter)
        except BadRow as reason:
            raise InputError(f"options.filter: {reason}.") from None

    def wanted_values(self, given: Any) -> dict[str, list[str]]:
        """Return a filter with each column under its own name and each value in the form in which it is compared."""
        if not isinstance(given, Mapping):
            raise BadRow("a filter is an object with a value, or a list of values, for each column")
        names = {fold(name): name for name in self._kept}
        if any(fold(name) not in names for name in given):
            raise BadRow(f"a filter may name only the columns that the index keeps ({', '.join(self._kept) or 'none'})")
        return {names[fold(name)]: sorted(comparable_values(values)) for name, values in given.items()}

    def search(
        self, query: str, vector: np.ndarray, options: RankingOptions, count: int, only: Mapping[str, Any] | None = None
    ) -> list[Hit]:
        """Return the best passages among those that pass both the filter in `options` and `only`."""
        allowed = np.ones(len(self), dtype=bool)
        for wanted in (self.wanted_values(options.filter), self.wanted_values(only or {})):
            for name, values in wanted.items():
                allowed &= np.isin(self._comparable_cells[name], values)
        numbers = np.flatnonzero(allowed)
        scores = (self._vectors @ vector)[numbers]
        if options.ranking != "dense":
            terms = Keywords(options.language).terms(query)
            bm25 = self._bm25.get_scores(terms)[numbers] if terms else np.zeros(len(numbers))
            if options.ranking == "keywords":
                numbers, scores = numbers[bm25 > 0], bm25[bm25 > 0]
            else:
                scores = 1 / (_FUSION_OFFSET + ranks_of(scores)) + (bm25 > 0) / (_FUSION_OFFSET + ranks_of(bm25))
        depth = options.rerank if self.reranker else 0
        best = np.argsort(-scores, kind="stable")[: max(count, depth)]
        hits = list(map(Hit, numbers[best].tolist(), scores[best].tolist()))
        if self.reranker and hits[:depth]:
            logits = self.reranker.first_outputs([Record(query, self[hit.number].text) for hit in hits[:depth]])
            relevance = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            again = (Hit(hit.number, score) for hit, score in zip(hits, relevance.tolist(), strict=False))
            hits[:depth] = sorted(again, key=lambda hit: -hit.score)
        return hits[:count]

    @functools.cached_property
    def _bm25(self) -> Any:
        try:
            return bm25s.BM25.load(self._folder / _KEYWORDS, allow_pickle=False, show_progress=False)
        except (OSError, ValueError):
            raise InputError(f"{self._folder / _KEYWORDS} is damaged. Make the index again.") from None

    @functools.cached_property
    def _comparable_cells(self) -> dict[str, np.ndarray]:
        cells = {name: self._table[_KEPT + name].to_pylist() for name in self._kept}
        return {name: np.array([min(comparable_values(cell)) for cell in own]) for name, own in cells.items()}


def document_key(text: str) -> int:
    """Return a hash by which a relevance judgement finds its document, whatever the spacing."""
    return int.from_bytes(hashlib.blake2b(" ".join(text.split()).encode(), digest_size=7).digest())


def write_library(
    folder: Path,
    passages: Sequence[Passage],
    vectors: np.ndarray,
    documents: Sequence[tuple[int, int]],
    cells: Sequence[Mapping[str, str]],
    language: str,
) -> None:
    """Write what `Library(folder)` reads. For each passage, `documents` has its two keys and `cells` its kept cells."""
    columns: dict[str, Any] = dict(zip(Passage._fields, map(list, zip(*passages, strict=True)), strict=True))
    columns |= dict(zip(("document", "titled"), map(list, zip(*documents, strict=True)), strict=True))
    columns |= {_KEPT + name: [each[name] for each in cells] for name in cells[0]}
    columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.flatten(), vectors.shape[1])
    table = pa.table(columns, metadata={"language": language.lower()})
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(str(folder / FOLDER / FILE), table.schema) as writer:
        writer.write_table(table)
    keywords = Keywords(language)
    bm25 = bm25s.BM25()
    bm25.index([keywords.terms(passage.text) or [""] for passage in passages], show_progress=False)
    bm25.save(folder / FOLDER / _KEYWORDS, show_progress=False)
