"""A dictionary of concepts, each with its ids and its names, and a search of those names by their spelling."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.cells import parse_cell
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, limits, read_rows
from raytrain.data.io.formats.read_errors import explaining_read_errors
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.knowledge.base import Knowledge
from raytrain.data.records import BadRow, Column, Row, as_text
from raytrain.errors import InputError

MAX_NAMES = 1_000_000
MAX_NAME_CHARACTERS = 1000

_ID = Column("data.dictionary", ("id", "concept", "concept_id", "cui", "code", "DiseaseID", "ChemicalID"))
_NAME = Column("data.dictionary", ("name", "term", "DiseaseName", "ChemicalName"))
_SYNONYMS = Column("data.dictionary", ("synonyms", "aliases"), required=False)
_OTHER_IDS = Column("data.dictionary", ("alt_ids", "AltDiseaseIDs"), required=False)
_FROM_A_DATA_FRAME = re.compile(r"(\d{1,2}|\d{4,})\.0")
"""A whole number that has been a float. With three digits it may be a code of ICD-9, where 250.0 is not 250."""


def normalize_name(name: str) -> str:
    """Return a name without its letter case and spacing. Signs stay, since HER2+ is not HER2-."""
    return " ".join(unicodedata.normalize("NFKC", name[:MAX_NAME_CHARACTERS]).casefold().split())


@dataclass(frozen=True, eq=False)
class Dictionary(Knowledge):
    """Concepts are known by their place in `concepts`, and distinct names by their place in `names`."""

    FILE = "dictionary.json"

    concepts: list[list[list[str]]]
    """Each concept's ids and its names. The first of each is the one that is shown."""
    mentions: list[list[Any]]
    """Each name that train gives to a concept, with that concept and how often it does so."""

    @classmethod
    def read(cls, data: Data) -> Self:
        """Read `data.dictionary`. Rows that begin with the same id are one concept."""
        concepts: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
        report = ReadReport()
        count = 0
        reading = ReadOptions(encoding=data.encoding)
        for source in find_sources(data.dictionary, data.root):
            for row in _rows(source, reading):
                try:
                    if row.problem or row.note:
                        report.add(row)
                        continue
                    ids, names = _entry(row)
                except BadRow as reason:
                    report.add(Row(row.where, problem=str(reason)))
                    continue
                known_ids, known_names = concepts.setdefault(ids[0], ({}, {}))
                known_ids.update(dict.fromkeys(ids))
                known_names.update(dict.fromkeys(names))
                count += len(names)
                if count > MAX_NAMES:
                    raise InputError(f"data.dictionary has over {MAX_NAMES:,} names, which is the limit.")
        report.refuse_bad_rows(reading, can_skip=False)
        if not concepts:
            raise InputError(
                "data.dictionary has no concept. It is a table with the columns id and name, or has lines such as "
                "D003920||Diabetes Mellitus|diabetes."
            )
        return cls([[list(ids), list(names)] for ids, names in concepts.values()], [])

    def with_mentions(self, mentions: Iterable[tuple[str, int]]) -> Self:
        """Return this dictionary with names that annotators have given to its concepts, beside any that it has."""
        counts = Counter({(name, concept): count for name, concept, count in self.mentions})
        counts |= Counter(mentions)
        return type(self)(self.concepts, [[*pair, count] for pair, count in sorted(counts.items())])

    def describe(self, concept: int) -> dict[str, str]:
        ids, names = self.concepts[concept]
        return {"id": ids[0], "name": names[0]}

    def find(self, identifier: str) -> list[int]:
        """Return the concepts that have this id, those for which it is the first before the others.

        A prefix such as `MESH:` may be left out on one side, but two ids with different prefixes differ.
        """
        prefix, _, bare = identifier.strip().casefold().rpartition(":")
        if bare not in self._by_id and _FROM_A_DATA_FRAME.fullmatch(bare):
            bare = bare.removesuffix(".0")
        found = self._by_id.get(bare, [])
        exact = [concept for own, concept in found if own == prefix]
        return exact or [concept for own, concept in found if not (own and prefix)]

    @functools.cached_property
    def owners(self) -> dict[str, list[int]]:
        """The concepts of each name. Those that train means by it come first, and then one whose main name it is."""
        found: dict[str, dict[int, None]] = defaultdict(dict)
        for name, concept, _ in sorted(self.mentions, key=lambda mention: -mention[2]):
            found[name][concept] = None
        for part in (slice(1), slice(1, None)):
            for concept, (_, names) in enumerate(self.concepts):
                for name in names[part]:
                    found[normalize_name(name)][concept] = None
        return {name: list(found[name]) for name in sorted(found, key=lambda name: (len(name), name))}

    @functools.cached_property
    def names(self) -> list[str]:
        """Every distinct name, normalised, the shortest first."""
        return list(self.owners)

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @functools.cached_property
    def synonyms(self) -> list[list[int]]:
        """The names of each concept."""
        found: list[list[int]] = [[] for _ in self.concepts]
        for number, concepts in enumerate(self.owners.values()):
            for concept in concepts:
                found[concept].append(number)
        return found

    @functools.cached_property
    def seen(self) -> frozenset[str]:
        return frozenset(name for name, _, _ in self.mentions)

    def overlaps(self, name: str) -> np.ndarray:
        """Return the cosine between a name and each of `names`, by TF-IDF over their runs of three characters."""
        vectorizer, by_trigram = self._tf_idf
        return np.asarray((vectorizer.transform([name]) @ by_trigram).toarray()[0])

    @functools.cached_property
    def _tf_idf(self) -> tuple[Any, Any]:
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
        from sklearn.pipeline import make_pipeline

        # Hashing keeps the trigrams that no name has, which would otherwise not count against a match.
        trigrams = HashingVectorizer(
            analyzer="char_wb", ngram_range=(3, 3), alternate_sign=False, norm=None, n_features=2**18, dtype=np.float32
        )
        vectorizer = make_pipeline(trigrams, TfidfTransformer())
        return vectorizer, vectorizer.fit_transform(self.names).T.tocsr()

    @functools.cached_property
    def _by_id(self) -> dict[str, list[tuple[str, int]]]:
        found = defaultdict(list)
        for part in (slice(1), slice(1, None)):
            for concept, (ids, _) in enumerate(self.concepts):
                for identifier in ids[part]:
                    prefix, _, bare = identifier.casefold().rpartition(":")
                    found[bare].append((prefix, concept))
        return dict(found)


def _rows(source: Source, reading: ReadOptions) -> Iterator[Row]:
    if FORMAT_OF_SUFFIX.get(source.suffix, "text") != "text":
        yield from read_rows(source, FORMAT_OF_SUFFIX[source.suffix], reading, [_NAME, _ID, _SYNONYMS, _OTHER_IDS])
        return
    started = False
    with explaining_read_errors(source, reading), source.open(reading.encoding) as stream:
        for number, line in limits.read_text_lines(stream, source.name):
            ids, bars, names = line.partition("||")
            if bars:
                started = True
                yield Row(f"{source.name}:{number}", {"id": ids, "synonyms": names})
            elif started and line.strip():
                yield Row(f"{source.name}:{number}", problem="expected ids and names with || between them")


def _entry(row: Row) -> tuple[list[str], list[str]]:
    ids = [*_listed(_ID.find(row.cells)), *_listed(_OTHER_IDS.find(row.cells))]
    name = as_text(_NAME.find(row.cells), "name", required=False).strip()
    names = [*filter(None, [name]), *_listed(_SYNONYMS.find(row.cells))]
    if not ids or not names:
        raise BadRow("a concept needs an id and a name")
    if max(map(len, names)) > MAX_NAME_CHARACTERS:
        raise BadRow(f"a name has over {MAX_NAME_CHARACTERS:,} characters")
    return ids, names


def _listed(cell: Any) -> Sequence[str]:
    """Read a list, or texts with bars between them. Commas and semicolons are often part of a name."""
    cell = parse_cell(cell) if isinstance(cell, str) and cell.lstrip().startswith(("['", '["')) else cell
    parts = cell if isinstance(cell, list) else as_text(cell, required=False).split("|")
    return [text for part in parts if (text := as_text(part, required=False).strip()) and text != "[]"]
