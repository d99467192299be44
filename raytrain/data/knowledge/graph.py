"""A knowledge graph: its triples, what its entities are called, where a text mentions them, and paths between them."""

import base64
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.formats import FORMAT_OF_SUFFIX, read_rows
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import find_sources
from raytrain.data.keywords import Keywords
from raytrain.data.knowledge.base import Knowledge
from raytrain.data.knowledge.dictionary import Dictionary, normalize_name
from raytrain.data.records import BadRow, Column, Row, as_text, fold
from raytrain.errors import InputError

MAX_TRIPLES = 2_000_000
HEAD = ("head", "subject", "source")
RELATION = ("relation", "predicate", "rel", "type")
TAIL = ("tail", "object", "target")

_LONGEST_NAME = 12
"""The most words of a name that is looked for in a text."""
_MOST_NEIGHBOURS = 200


class Mention(NamedTuple):
    """The characters of a text that name some entities, of which the best connected comes first."""

    start: int
    end: int
    entities: list[int]


class Path(NamedTuple):
    """A walk of one or two edges. An edge that is walked from its tail has its relation's number plus their count."""

    entities: tuple[int, ...]
    relations: tuple[int, ...]
    weight: float
    """The chance that a random walk from its first entity goes this way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Graph(Knowledge):
    """Entities and relations are known by their places in the lists of their ids."""

    FILE = "graph.json"

    entities: list[str] = dataclasses.field(default_factory=list)
    relations: list[str] = dataclasses.field(default_factory=list)
    triples: list[list[int]] = dataclasses.field(default_factory=list)
    held_out: list[list[int]] = dataclasses.field(default_factory=list)
    """The triples that were not trained on. They serve only to leave other right answers out of a ranking."""
    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    descriptions: dict[str, str] = dataclasses.field(default_factory=dict)
    encoded_vectors: str = ""
    """A row of float32 for each entity, in base64, if a model has learnt any."""

    @classmethod
    def read(cls, data: Data) -> Self:
        """Read the triples of `data.graph`."""
        graph = cls().with_triples(_cells_in(data, "graph", [HEAD, RELATION, TAIL]))
        if not graph.triples:
            raise InputError("data.graph has no triple. Each of its rows is a head, a relation and a tail.")
        return graph

    def with_triples(self, triples: Iterable[Sequence[str]], held_out: Iterable[Sequence[str]] = ()) -> Self:
        """Return a graph of just these triples, in which each entity and relation of this one keeps its number."""
        entities = {name: number for number, name in enumerate(self.entities)}
        relations = {name: number for number, name in enumerate(self.relations)}

        def numbered(given: Iterable[Sequence[str]]) -> list[list[int]]:
            found: dict[tuple[int, int, int], None] = {}
            for head, relation, tail in given:
                first, last = (entities.setdefault(each, len(entities)) for each in (head, tail))
                found[first, relations.setdefault(relation, len(relations)), last] = None
                if len(found) > MAX_TRIPLES:
                    raise InputError(f"The graph has over {MAX_TRIPLES:,} triples, which is the limit.")
            return list(map(list, found))

        own, others = numbered(triples), numbered(held_out)
        return dataclasses.replace(
            self, entities=list(entities), relations=list(relations), triples=own, held_out=others, encoded_vectors=""
        )

    def with_texts(self, data: Data) -> Self:
        """Return the graph with the names in `data.dictionary` and the texts in `data.descriptions`, if set."""
        names, descriptions = self.names, self.descriptions
        if data.dictionary:
            dictionary = Dictionary.read(data)
            names = {
                each: dictionary.concepts[found[0]][1] for each in self.entities if (found := dictionary.find(each))
            }
        if data.descriptions:
            rows = _cells_in(data, "descriptions", [("entity", "id"), ("description", "text")])
            descriptions = {entity: text for entity, text in rows if entity in self.entity_numbers}
        for key, matched in (("dictionary", len(names)), ("descriptions", len(descriptions))):
            if getattr(data, key) and not matched:
                raise InputError(f"data.{key} has none of the graph's entities. Its ids must be theirs.")
        return dataclasses.replace(self, names=names, descriptions=descriptions)

    def with_vectors(self, vectors: np.ndarray) -> Self:
        """Return the graph for a task that reads text. It has no trace of any triple that was held out."""
        encoded = base64.b64encode(vectors.astype("<f4").tobytes()).decode()
        return dataclasses.replace(self, held_out=[], encoded_vectors=encoded)

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        """The entities' vectors, centred and scaled to a variance of 1, and then a row of zeros that stands for -1."""
        rows = np.frombuffer(base64.b64decode(self.encoded_vectors), dtype="<f4")
        if not len(rows):
            return np.zeros((len(self.entities) + 1, 1), dtype=np.float32)
        rows = rows.reshape(len(self.entities), -1)
        rows = rows - rows.mean(axis=0)
        return np.vstack([rows / (rows.std() or 1), np.zeros_like(rows[:1])])

    @functools.cached_property
    def entity_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.entities)}

    @functools.cached_property
    def relation_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.relations)}

    def names_of(self, entity: int) -> list[str]:
        identifier = self.entities[entity]
        return self.names.get(identifier) or [identifier.replace("_", " ")]

    def entity_called(self, text: str) -> int | None:
        """Return the entity that has this id, or else the only one that has this name."""
        if text in self.entity_numbers:
            return self.entity_numbers[text]
        found = self._by_name.get(normalize_name(text.replace("_", " ")), [])
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def edges(self) -> list[list[tuple[int, int]]]:
        """For each entity, the relation and the far end of each of its edges. See `Path` for those that point at it."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.entities]
        for head, relation, tail in self.triples:
            found[head].append((relation, tail))
            found[tail].append((relation + len(self.relations), head))
        return found

    def paths_from(self, entities: Iterable[int], hops: int) -> dict[int, list[Path]]:
        """Return the walks from these entities by where they end, with the shortest and then the likeliest first."""
        found = defaultdict(list)
        frontier = [Path((entity,), (), 1.0) for entity in dict.fromkeys(entities)]
        for _ in range(hops):
            longer = []
            for path in sorted(frontier, key=lambda path: -path.weight)[:_MOST_NEIGHBOURS]:
                edges = self.edges[path.entities[-1]]
                for relation, end in edges[: 10 * _MOST_NEIGHBOURS]:
                    if end not in path.entities:
                        longer.append(
                            Path((*path.entities, end), (*path.relations, relation), path.weight / len(edges))
                        )
            for path in sorted(longer, key=lambda path: -path.weight):
                found[path.entities[-1]].append(path)
            frontier = longer
        return found

    def as_triples(self, path: Path) -> list[list[str]]:
        """Return a walk's edges as they stand in the graph."""
        triples = []
        for start, relation, end in zip(path.entities, path.relations, path.entities[1:], strict=False):
            is_inverse, relation = divmod(relation, len(self.relations))
            head, tail = (end, start) if is_inverse else (start, end)
            triples.append([self.entities[head], self.relations[relation], self.entities[tail]])
        return triples

    def mentions_in(self, text: str, language: str) -> list[Mention]:
        """Find names from the left, each time the longest. Case, endings and the commonest words make no difference."""
        by_stems = self._by_stems(language)
        stems, spans = Keywords(language).stems_with_spans(text)
        mentions = []
        start = 0
        while start < len(stems):
            ends = range(min(start + _LONGEST_NAME, len(stems)), start, -1)
            end = next((end for end in ends if tuple(stems[start:end]) in by_stems), None)
            if end:
                mentions.append(Mention(spans[start][0], spans[end - 1][1], by_stems[tuple(stems[start:end])]))
            start = end or start + 1
        return mentions

    def _by_stems(self, language: str) -> Mapping[tuple[str, ...], list[int]]:
        if language not in self._stemmed_names:
            keywords = Keywords(language)
            found: dict[tuple[str, ...], dict[int, None]] = defaultdict(dict)
            for entity in sorted(range(len(self.entities)), key=lambda entity: -len(self.edges[entity])):
                for name in self.names_of(entity) if self.edges[entity] else ():
                    found[tuple(keywords.stems_with_spans(name)[0])][entity] = None
            self._stemmed_names[language] = {stems: list(entities) for stems, entities in found.items()}
        return self._stemmed_names[language]

    @functools.cached_property
    def _stemmed_names(self) -> dict[str, dict[tuple[str, ...], list[int]]]:
        return {}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for entity, identifier in enumerate(self.entities):
            for name in {normalize_name(each.replace("_", " ")) for each in (identifier, *self.names_of(entity))}:
                found[name].append(entity)
        return dict(found)


def _cells_in(data: Data, key: str, names: Sequence[tuple[str, ...]]) -> Iterator[list[Any]]:
    """Yield the cells of each row of a key's files. A table with no header has its columns in this order."""
    columns = [Column(f"data.{key}", each) for each in names]
    reading = ReadOptions(encoding=data.encoding, columns=tuple(each[0] for each in names))
    report = ReadReport()
    for source in find_sources(getattr(data, key), data.root):
        for number, row in enumerate(read_rows(source, FORMAT_OF_SUFFIX.get(source.suffix), reading, columns)):
            headings = [cell for cell in row.cells.values() if any(fold(str(cell)) in each for each in names)]
            if number == 0 and len(headings) >= len(names) - 1 and tuple(row.cells) == reading.columns:
                wanted = ", ".join(each[0] for each in names)
                raise InputError(f"{row.where} looks like a header, but does not name all of the columns {wanted}.")
            try:
                if row.problem or row.note:
                    report.add(row)
                else:
                    yield [as_text(column.find(row.cells), column.names[0]).strip() for column in columns]
            except BadRow as reason:
                report.add(Row(row.where, problem=str(reason)))
    report.refuse_bad_rows(reading, can_skip=False)
