"""What TransE and KEPLER share: a head's vector plus a relation's should lie near the tail's."""

import functools
import statistics
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch.nn.functional import logsigmoid

from raytrain.config.data import Data, ReadOptions
from raytrain.config.section import Section
from raytrain.data.io.formats import FORMAT_OF_SUFFIX
from raytrain.data.knowledge.graph import HEAD, RELATION, TAIL, Graph
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.models.pooling import mean_pooled
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import SampleRecord
from raytrain.tasks.core.knowledge import IndexedTask, Records
from raytrain.tasks.core.task import Scores, TaskProperties

_HITS_AT = (1, 3, 10)


class TripleOptions(Section):
    """The loss, which sets a triple against copies with a random head or tail, and how many tails are predicted."""

    margin: PositiveFloat = 6
    """True triples are pulled nearer than this, and false ones pushed further."""
    norm: Literal[1, 2] = 1
    negatives: int = Field(default=32, ge=1, le=1024)
    """How many false heads, and as many false tails, each triple has."""
    top_k: int = Field(default=10, ge=1, le=1000)


class RelationVectors(torch.nn.Embedding):
    """A row for each relation."""

    def take_over(self, stored: Mapping[str, torch.Tensor]) -> None:
        """Keep the rows of a starting model that had fewer relations. New ones are numbered after those."""
        rows = stored.get("weight")
        if rows is not None and len(rows) <= self.num_embeddings and rows.shape[1:] == (self.embedding_dim,):
            self.weight.data[: len(rows)] = rows


class TripleTask(IndexedTask, SampleRecord):
    """Predicts the tail of a triple. A record's `text` is its head, its `extra` its relation and its `answer` its tail.

    An example is its head as the model reads it, with the three numbers in `triple`. Its output is the head's vector
    and then the relation's. Relations are the task's own head.
    """

    Options: ClassVar[type[Section]] = TripleOptions
    options: TripleOptions
    Kind = Graph
    knowledge: Graph
    data_keys: ClassVar[tuple[str, ...]] = ("dictionary",)
    metrics = ("mrr", *(f"hits_{depth}" for depth in _HITS_AT), "mean_rank")
    lower_is_better = frozenset({"mean_rank"})
    properties = TaskProperties(
        scoring="heads and tails are ranked among all entities, less the other right ones; ties take their mean rank",
        uses_pooler=False,
        exportable=False,
    )

    @abstractmethod
    def entity_examples(self, entities: Sequence[int]) -> list[Example]:
        """Return each entity as the model reads it."""

    def read_knowledge(self, data: Data, records: Records) -> Graph:
        def triples(*splits: str) -> Iterator[tuple[str, str, str]]:
            return ((each.text, each.extra, each.answer) for each in records(self.knowing(None), splits))

        graph = (self.knowledge or Graph()).with_triples(triples("train"), triples("dev", "test", "left_out"))
        return graph.with_texts(data) if graph.triples else graph

    def default_format(self, suffix: str) -> str | None:
        return "tsv" if FORMAT_OF_SUFFIX.get(suffix, "text") == "text" else FORMAT_OF_SUFFIX[suffix]

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {
            "head": Column.named("data.text", reading.text, *HEAD),
            "relation": Column.named("data.text_pair", reading.text_pair, *RELATION),
        }
        if labelled:
            columns["tail"] = Column.named("data.label", reading.target or reading.label, *TAIL)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        """The second text of a labelled record has its tail too, so that two triples never pass for the same text."""
        head, relation = (as_text(cells[role], role).strip() for role in ("head", "relation"))
        tail = as_text(cells["tail"], "tail").strip() if labelled else None
        if graph := self.knowledge:
            if relation not in graph.relation_numbers:
                raise BadRow("the relation is none of the graph's")
            if tail is not None and graph.entity_called(tail) is None:
                raise BadRow("the tail is no entity of the graph")
            self.head_example(head)
        return Record(head, relation if tail is None else f"{relation} {tail}", tail, relation)

    def head_example(self, head: str) -> Example:
        """Return a head as the model reads it, or raise `BadRow`."""
        entity = self.knowledge.entity_called(head)
        if entity is None:
            raise BadRow("the head is no entity of the graph")
        return self.entity_examples([entity])[0]

    def sample(self, reading: ReadOptions) -> Record:
        return self.parse({"head": self.knowledge.entities[0], "relation": self.knowledge.relations[0]}, False)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        graph = self.knowledge
        encoded = []
        for record in records:
            head, tail = (graph.entity_called(each or "") for each in (record.text, record.answer))
            triple = [-1 if head is None else head, graph.relation_numbers[record.extra], -1 if tail is None else tail]
            example = self.head_example(record.text) | {"triple": np.array(triple, dtype=np.int32)}
            encoded.append(Encoded(record, [example], len(example["input_ids"])))
        return encoded

    def own_head(self, config: Any) -> torch.nn.Module:
        """A relation starts about as long as the margin. A shorter one would leave a head nearest to itself."""
        relations = RelationVectors(len(self.knowledge.relations), config.hidden_size)
        torch.nn.init.normal_(relations.weight, std=self.options.margin / config.hidden_size ** (1 / self.options.norm))
        return relations

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Each entity is read once, however many triples have it."""
        triples = np.stack([example["triple"] for example in examples])
        false = np.stack([each.choice(self._seen, 2 * self.options.negatives) for each in rngs_for(triples, rng)])
        entities, rows = np.unique(np.column_stack([triples[:, [0, 2]], false]), return_inverse=True)
        answers = {"rows": torch.from_numpy(rows).view(len(triples), -1), "relations": torch.from_numpy(triples[:, 1])}
        return Batch(self.inputs(self.entity_examples(entities.tolist())), answers, len(examples))

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        states = model.base_model(**inputs).last_hidden_state.float()
        return mean_pooled(states, inputs["attention_mask"])

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """False triples weigh by how plausible the model finds them, as Sun et al. (2019) propose."""
        count = self.options.negatives
        vectors = torch.nn.functional.embedding(batch.answers["rows"], self.forward(model, batch.inputs))
        heads, tails, false_heads, false_tails = vectors.split([1, 1, count, count], dim=1)
        relations = model.own_head(batch.answers["relations"]).float()[:, None]
        gaps = torch.cat([heads - tails, false_heads - tails, heads - false_tails], dim=1) + relations
        scores = self.options.margin - torch.linalg.vector_norm(gaps, self.options.norm, dim=2)
        true, false = scores[:, 0], scores[:, 1:]
        return -(logsigmoid(true).sum() + (false.detach().softmax(dim=1) * logsigmoid(-false)).sum())

    @property
    def index_size(self) -> int:
        return len(self.knowledge.entities)

    def index_rows(self, model: Any, entries: range) -> np.ndarray:
        return self._vectors(model, self.entity_examples(entries))

    def _vectors(self, model: Any, examples: Sequence[Example]) -> np.ndarray:
        return self.forward(model, Batch(self.inputs(examples)).to(model.device).inputs).cpu().numpy()

    def infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        numbers = torch.tensor([int(example["triple"][1]) for example in examples], device=model.device)
        relations = model.own_head(numbers).detach().float().cpu().numpy()
        with torch.no_grad():
            return list(np.stack([self._vectors(model, examples), relations], axis=1))

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        head, relation, _ = item.examples[0]["triple"].tolist()
        distances = self._distances(outputs[0].sum(axis=0))
        best = [each for each in np.argsort(distances, kind="stable").tolist() if each != head][: self.options.top_k]
        known = {end for edge, end in self.knowledge.edges[head] if edge == relation} if head >= 0 else set()
        return {
            "tails": [self.knowledge.entities[each] for each in best],
            "distances": distances[best].tolist(),
            "known": [each in known for each in best],
        }

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        """Return the rank of the tail and, unless it is a new entity, that of the head."""
        assert self.index is not None
        head, relation, tail = item.examples[0]["triple"].tolist()
        head_vector, relation_vector = outputs[0]
        ranks = [self._rank(head_vector + relation_vector, tail, self._answers[head, relation, None])]
        if head >= 0:
            ranks.append(self._rank(self.index[tail] - relation_vector, head, self._answers[None, relation, tail]))
        return ranks

    def score(self, outcomes: Sequence[Any]) -> Scores:
        ranks = [rank for outcome in outcomes for rank in outcome]
        hits = {f"hits_{depth}": statistics.fmean(rank <= depth for rank in ranks) for depth in _HITS_AT}
        return Scores(
            {"mrr": statistics.fmean(1 / rank for rank in ranks)} | hits | {"mean_rank": statistics.fmean(ranks)}
        )

    def _distances(self, vector: np.ndarray) -> np.ndarray:
        assert self.index is not None
        return np.asarray(np.linalg.norm(self.index - vector, self.options.norm, axis=1))

    def _rank(self, vector: np.ndarray, wanted: int, right: Sequence[int]) -> float:
        """A distance that is NaN counts against the wanted entity."""
        distances = self._distances(vector)
        others = np.delete(distances, [wanted, *right])
        return float(1 + (~(others >= distances[wanted])).sum() + (others == distances[wanted]).sum() / 2)

    @functools.cached_property
    def _seen(self) -> np.ndarray:
        """The entities of train. If the others were drawn too, the model would learn that nothing is true of them."""
        return np.unique(np.array(self.knowledge.triples)[:, [0, 2]])

    @functools.cached_property
    def _answers(self) -> Mapping[tuple[int | None, int, int | None], list[int]]:
        found: dict[tuple[int | None, int, int | None], list[int]] = defaultdict(list)
        for head, relation, tail in (*self.knowledge.triples, *self.knowledge.held_out):
            found[head, relation, None].append(tail)
            found[None, relation, tail].append(head)
        return found


def rngs_for(triples: np.ndarray, rng: np.random.Generator) -> list[np.random.Generator]:
    """Return a generator for each triple, whose draws do not depend on the other triples of its micro-batch."""
    salt = int(rng.integers(1 << 62))
    return [np.random.default_rng([salt, *triple]) for triple in triples.tolist()]
