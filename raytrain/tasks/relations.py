"""Relations between entities that are already marked: between two mentions, or between two concepts of a document.

Each ordered pair of *arguments* is one example, in which the pair's mentions are marked, and is asked of each label
whether it holds. A pair with no label has no relation, and counts in no score.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy.special import expit
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, gelu

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section, Strings
from raytrain.config.validation import suggest
from raytrain.data.entities import concepts_in, entities_in, items_in
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch, multi_hot, pad, unanswered
from raytrain.tasks.core.capabilities import Confusion, OptionsFromData, PacksExamples, ReportsConfusions, SampleRecord
from raytrain.tasks.core.entities import SpanOutcome, format_of_annotations, pooled_confusions, pooled_scores
from raytrain.tasks.core.entity_markers import HEAD, TAIL, Markable, Marked, Marks, gaps
from raytrain.tasks.core.overrides import PredictsThroughLogits
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.task import MASKED_LOGIT, Scores, TaskProperties, label_config

MAX_ENTITIES = 2000

_STAND_IN_LENGTH = 8
_DISTANCES = 16
_FAR = 1 << 20

_UNFINDABLE = (
    "have a relation that cannot be found, since its concept has no mention, its head is its tail, or "
    "options.pairs, options.max_distance or options.max_pairs leaves its pair out"
)


class RelationOptions(Section):
    """Which pairs of a text are judged, and how relations are read."""

    between: Literal["mentions", "concepts"] | None = None
    """What a relation connects. By default this is as in train."""
    pairs: tuple[tuple[str, str], ...] | None = None
    """The types of head and tail that may be related. By default, those that are related in train."""
    max_distance: NonNegativeInt | None = None
    """The most characters between the closest mentions of a pair."""
    max_pairs: PositiveInt = 1000
    """Of a text with more, the closest are taken."""
    threshold: float = Field(default=0.5, gt=0, lt=1)
    no_relation: Strings = ("no_relation", "no relation", "no-relation", "no-rel", "none", "na", "n/a")
    """Labels, in any letter case, which say that a pair is not related."""
    entities: str | None = None
    """The column that has the entities."""


class Argument(NamedTuple):
    """The head or the tail of a pair: one mention, or a concept with all its mentions."""

    name: int | str
    """A mention's place in the list of entities, or a concept's id."""
    kind: str
    mentions: list[int]


class _Relation(NamedTuple):
    head: int | str
    tail: int | str
    label: str
    score: float


class PairHead(nn.Module):
    """A pair is known by its two arguments, the text as a whole, and how far apart the arguments are.

    An argument is the log-sum-exp of the states of its mentions, so that any one of them can give the evidence.
    """

    def __init__(self, hidden_size: int, labels: int) -> None:
        super().__init__()
        self.mixing = nn.Linear(3 * hidden_size, hidden_size)
        self.distances = nn.Embedding(2 * _DISTANCES, hidden_size)
        self.labels = nn.Linear(hidden_size, max(labels, 1))  # a job is checked before its labels are known

    def forward(self, states: torch.Tensor, sides: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        states = states.float()
        heads = sides % TAIL == HEAD
        tails = sides >= TAIL
        pooled = [
            states.masked_fill(~within[:, :, None], MASKED_LOGIT).logsumexp(dim=1) * within.any(dim=1, keepdim=True)
            for within in (heads, tails)
        ]
        pooled.append((states * present[:, :, None]).sum(dim=1) / present.sum(dim=1, keepdim=True))
        mixed = self.mixing(torch.cat(pooled, dim=1).to(self.mixing.weight.dtype))
        logits: torch.Tensor = self.labels(gelu(mixed + self.distances(_distance_classes(heads, tails))))
        return logits


def _distance_classes(heads: torch.Tensor, tails: torch.Tensor) -> torch.Tensor:
    """Classify each row by the root of the tokens between its closest head and tail, and by which is first."""
    places = torch.arange(heads.shape[1], device=heads.device)
    roots = torch.arange(1, _DISTANCES, device=heads.device)
    ahead = (places[None, :] - places[:, None]).int()
    apart = ~(heads[:, :, None] & tails[:, None, :])
    forward, backward = (
        each.masked_fill(each < 0, _FAR).masked_fill(apart, _FAR).flatten(1).amin(1)
        for each in (ahead[None], -ahead[None])
    )
    return (torch.minimum(forward, backward)[:, None] >= roots * roots).sum(dim=1) + _DISTANCES * (backward < forward)


class Relations(OptionsFromData, PacksExamples, SampleRecord, ReportsConfusions, PredictsThroughLogits):
    """Labels each ordered pair of a text's arguments.

    A record's `extra` has the start, end, type and concepts of each entity, and its `answer` has the head, tail and
    label of each relation. An example's `pair` has the numbers of its two arguments. A text with no pair has one
    example in which that is empty.
    """

    Options = RelationOptions
    options: RelationOptions
    head = "AutoModel"
    metrics = ("f1", "precision", "recall", "macro_f1", "loss")
    properties = TaskProperties(
        scoring="micro-averaged over relations, exact head, tail and label; pairs with no relation are not counted",
        uses_pooler=False,
        why_no_student="The relations task cannot be distilled.",
    )

    def default_format(self, suffix: str) -> str | None:
        return format_of_annotations(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled)
        columns["text"] = columns["text"].holding("document")
        columns["entities"] = Column.named("options.entities", self.options.entities, "entities", "spans")
        if labelled:
            columns["answer"] = Column.named("data.label", reading.label, "relations")
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text = as_text(cells["text"], required=labelled)
        given = items_in(cells["entities"], "entities")
        if len(given) > MAX_ENTITIES:
            raise BadRow(f"there are {len(given):,} entities, and a text may have {MAX_ENTITIES:,}; split it")
        entities, mended = entities_in(given, text, self.data_rules)
        if sum(len(each.concepts) for each in entities) > 2 * MAX_ENTITIES:
            raise BadRow(f"the entities name concepts over {2 * MAX_ENTITIES:,} times; split the text")
        extra = [[each.start, each.end, each.labels[0], list(each.concepts)] for each in entities]
        if not labelled:
            if self._of_concepts and len(entities) > 1 and not any(each.concepts for each in entities):
                raise BadRow("this model relates concepts, so entities need a `concept`")
            return Record(text, extra=extra, mended=mended)
        found = (triple for item in items_in(cells["answer"], "relations") for triple in self._relations(item, extra))
        return Record(text, answer=[list(triple) for triple in dict.fromkeys(found)], extra=extra, mended=mended)

    def _relations(self, item: Any, entities: list[list[Any]]) -> list[tuple[Any, Any, str]]:
        """Read one relation. It gives several if it has several labels, or a mention names several concepts."""
        if not isinstance(item, dict):
            raise BadRow("a relation needs a head, a tail and a label")
        given = item.get("label") or item.get("labels")
        labels = [
            as_text(each, "relation's label").strip()
            for each in (given if given and isinstance(given, list) else [given])
        ]
        sides: list[Sequence[int | str]]
        if item.get("head") is None and item.get("head_concept") is not None:
            if self.options.between == "mentions":
                raise BadRow("a relation is between concepts, and options.between is mentions")
            sides = [concepts_in(item.get(f"{side}_concept")) for side in ("head", "tail")]
        else:
            places = [_place(item.get(side), len(entities)) for side in ("head", "tail")]
            sides = [entities[place][3] if self._of_concepts else [place] for place in places]
        if not all(sides):
            raise BadRow("a relation's head or tail has no concept")
        none = {label.casefold() for label in self.options.no_relation}
        return [(a, b, label) for a in sides[0] for b in sides[1] for label in labels if label.casefold() not in none]

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b", extra=[])

    def labels_in(self, record: Record) -> list[str]:
        return [label for _, _, label in record.answer]

    def traits_in(self, record: Record) -> list[str]:
        kinds = {each.name: each.kind for concepts in (False, True) for each in _arguments(record, concepts)}
        levels = ["concepts" if isinstance(head, str) else "mentions" for head, _, _ in record.answer]
        return levels + [json.dumps([kinds[a], kinds[b]]) for a, b, _ in record.answer if a in kinds and b in kinds]

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        between = self.options.between or ("concepts" if "concepts" in counts else "mentions")
        related = sorted(tuple(json.loads(trait)) for trait in counts if trait.startswith("["))
        if counts and not related:
            raise InputError("No relation in train is between the concepts of its text's entities. Do the ids match?")
        kinds = {kind for pair in related for kind in pair}
        if related and self.options.pairs is not None and not set(related) & set(self.options.pairs):
            hint = next((suggest(kind, kinds) for pair in self.options.pairs for kind in pair if kind not in kinds), "")
            raise InputError(f"options.pairs has no types of head and tail that are related in train.{hint}")
        pairs = self.options.pairs
        if pairs is None and related:
            pairs = tuple(related)
        return dataclasses.replace(self, options=self.options.model_copy(update={"between": between, "pairs": pairs}))

    def check(self, config: Any) -> None:
        hf.require_an_encoder(config)
        if not any(self.label_counts.values()):
            raise InputError("No training record has a relation. Name the column that holds them in data.label.")

    def head_config(self) -> dict[str, Any]:
        return label_config(self.labels)

    def own_head(self, config: Any) -> nn.Module:
        return PairHead(config.hidden_size, len(self.labels))

    @property
    def _of_concepts(self) -> bool:
        return self.options.between == "concepts"

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        marks_of = functools.cache(functools.partial(Marks.of, self.tokenizer))
        return [self._encode(record, marks_of) for record in records]

    def _encode(self, record: Record, marks_of: Callable[[str, str], Marks]) -> Encoded:
        gold: dict[tuple[Any, Any], list[int]] = {}
        for head, tail, label in record.answer or []:
            if isinstance(head, str) != self._of_concepts:
                raise InputError(
                    "Some relations are between mentions, and others between concepts. "
                    "Set options.between: concepts to take them all as the latter."
                )
            labels = gold.setdefault((head, tail), [])
            if label in self._ids:
                labels.append(self._ids[label])
        arguments = _arguments(record, self._of_concepts)
        room = self.tokenizer.max_content_length()
        text = Markable.of(self.tokenizer, record.text, _spans(record))
        examples = []
        truncated = False
        for pair in self._candidates(record, arguments)[: self.options.max_pairs].tolist():
            head, tail = (arguments[number] for number in pair)
            marks = marks_of("@", head.kind), marks_of("#", tail.kind)
            marked = text.marked((head.mentions, tail.mentions), marks, room)
            examples.append(self._example(marked, pair, gold.pop((head.name, tail.name), [])))
            truncated |= marked.is_cut
        if not examples:
            start = text.ids[: min(room, _STAND_IN_LENGTH)]
            examples = [self._example(Marked(start, np.zeros(len(start), np.int8), is_cut=False), [], [])]
        tokens = len(text.ids) + self.tokenizer.max_length - room
        return Encoded(record, examples, tokens, truncated, _UNFINDABLE if gold else None)

    def _example(self, marked: Marked, pair: Sequence[int], labels: Sequence[int]) -> Example:
        example = self.tokenizer.add_special_tokens(marked.ids)
        prefix = self.tokenizer.prefix_length
        sides = np.zeros(len(example["input_ids"]), dtype=np.int8)
        sides[prefix : prefix + len(marked.sides)] = marked.sides
        return example | {"sides": sides, "pair": np.array(pair, np.int32), "labels": np.array(labels, np.int32)}

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        return super().inputs(examples) | {"sides": pad([example["sides"] for example in examples], 0)}

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        states = model(**{name: each for name, each in inputs.items() if name != "sides"}).last_hidden_state
        logits: torch.Tensor = model.own_head(states, inputs["sides"], inputs["attention_mask"])
        return logits

    def _candidates(self, record: Record, arguments: Sequence[Argument]) -> np.ndarray:
        """Return a row for each head and tail that may be related, the closest first."""
        if not arguments:
            return np.zeros((0, 2), dtype=np.int64)
        spans = _spans(record)[[mention for each in arguments for mention in each.mentions]]
        starts = np.cumsum([0, *(len(each.mentions) for each in arguments[:-1])])
        distances = np.minimum.reduceat(np.minimum.reduceat(gaps(spans, spans), starts), starts, axis=1)
        allowed = ~np.eye(len(arguments), dtype=bool)
        if self.options.pairs is not None:
            kinds = {kind: number for number, kind in enumerate({each.kind for each in arguments})}
            related = np.zeros((len(kinds), len(kinds)), dtype=bool)
            for head, tail in self.options.pairs:
                if head in kinds and tail in kinds:
                    related[kinds[head], kinds[tail]] = True
            own = [kinds[each.kind] for each in arguments]
            allowed &= related[np.ix_(own, own)]
        if self.options.max_distance is not None:
            allowed &= distances <= self.options.max_distance
        return np.argwhere(allowed)[np.argsort(distances[allowed], kind="stable")]

    def pack(self, examples: list[Example]) -> list[Example]:
        return [example for example in examples if len(example["pair"])]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.from_numpy(np.stack([multi_hot(example["labels"], len(self.labels)) for example in examples]))
        is_pair = torch.tensor([bool(len(example["pair"])) for example in examples])
        return Batch(self.inputs(examples), {"labels": labels, "is_pair": is_pair}, int(is_pair.sum()))

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.forward(model, batch.inputs).float()

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.logits(model, unanswered(inputs))

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        losses = binary_cross_entropy_with_logits(logits, batch.answers["labels"], reduction="none")
        return losses.sum(dim=1) * batch.answers["is_pair"]

    def _found(self, item: Encoded, outputs: Sequence[np.ndarray]) -> list[_Relation]:
        """Return the relations that are predicted, in the order of their arguments."""
        arguments = _arguments(item.record, self._of_concepts)
        probabilities = expit(np.stack(outputs))
        found = []
        for number, label in np.argwhere(probabilities >= self.options.threshold).tolist():
            if len(item.examples[number]["pair"]):
                head, tail = item.examples[number]["pair"].tolist()
                found.append((head, tail, label, float(probabilities[number, label])))
        return [
            _Relation(arguments[head].name, arguments[tail].name, self.labels[label], score)
            for head, tail, label, score in sorted(found)
        ]

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record = item.record
        suffix = "_concept" if self._of_concepts else ""
        arguments = _arguments(record, self._of_concepts)
        relations = []
        first_mention = {each.name: slice(*record.extra[each.mentions[0]][:2]) for each in arguments}
        for head, tail, label, score in self._found(item, outputs):
            texts = {"head_text": record.text[first_mention[head]], "tail_text": record.text[first_mention[tail]]}
            relations.append({f"head{suffix}": head, f"tail{suffix}": tail, "label": label, "score": score} | texts)
        judged = len(self.pack(item.examples))
        prediction: dict[str, Any] = {"relations": relations, "pairs": judged}
        if judged == self.options.max_pairs:
            left_out = len(self._candidates(record, arguments)) - judged
            if left_out:
                prediction["pairs_left_out"] = left_out
        return prediction | flag_truncation(item)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        gold = [((head, tail), label) for head, tail, label in item.record.answer]
        found = [((head, tail), label) for head, tail, label, _ in self._found(item, outputs)]
        losses = [
            float((np.logaddexp(0, logits) - logits * multi_hot(example["labels"], len(self.labels))).sum())
            for example, logits in zip(item.examples, outputs, strict=True)
            if len(example["pair"])
        ]
        return list(SpanOutcome.of(gold, found, sum(losses), len(losses)))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        return pooled_scores(outcomes)

    def confusions(self, outcomes: Sequence[Any]) -> list[Confusion]:
        return pooled_confusions(outcomes)


def _place(value: Any, count: int) -> int:
    if not (str(value).isdecimal() and len(str(value)) < 10 and int(value) < count):
        raise BadRow(f"a relation's head and tail must be places in the list of {count} entities, counted from 0")
    return int(value)


def _spans(record: Record) -> np.ndarray:
    return np.array([entity[:2] for entity in record.extra], dtype=np.int32).reshape(-1, 2)


def _arguments(record: Record, of_concepts: bool) -> list[Argument]:
    """Return a record's mentions or its concepts as arguments. A concept has the type of its first mention."""
    arguments: dict[int | str, Argument] = {}
    for number, (_, _, kind, concepts) in enumerate(record.extra):
        for name in concepts if of_concepts else [number]:
            arguments.setdefault(name, Argument(name, kind, [])).mentions.append(number)
    return list(arguments.values())
