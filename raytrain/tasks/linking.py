"""Linking mentions to the concepts of a dictionary, after BioSyn (Sung et al., 2020).

A mention's score for a name mixes the cosine of their vectors with that of their spellings. Training raises the summed
probability of the right concept's synonyms, among the names that are spelt most like the mention and all the other
names of the step. BioSyn takes half its candidates from a search with the model as it was at the start of the epoch.
That search is state which a new worker would lack, so here the step's other names take its place.
"""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt

from raytrain.config.data import Data, ReadOptions
from raytrain.config.section import Section
from raytrain.data.abbreviations import abbreviations_in, spelt_out
from raytrain.data.cells import parse_cell
from raytrain.data.entities import concepts_in, entities_in
from raytrain.data.knowledge.dictionary import Dictionary, normalize_name
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.tasks.core.batch import Batch, pad
from raytrain.tasks.core.capabilities import AddsRecords, CustomReplies, PacksExamples
from raytrain.tasks.core.embedding import EmbeddingOptions, EmbeddingTask
from raytrain.tasks.core.knowledge import IndexedTask, Records
from raytrain.tasks.core.task import MASKED_LOGIT, Scores, TaskProperties

_NO_CONCEPT = ("nil", "none", "cui-less", "-")
_UNKNOWN = "a concept's id is not in the dictionary, so its mention counts as having no match"
_NO_SYNONYM = "name a concept that has no other name, so there is nothing to learn from them"
_RANKED_NAMES = 200
_SCORED_CONCEPTS = 5


class LinkingOptions(EmbeddingOptions):
    """How a name is scored, what is trained on, and when there is no match."""

    spelling_weight: float = Field(default=0.25, ge=0, le=1)
    """The share of a score that comes from the spelling."""
    threshold: float = Field(default=0.4, ge=-1, le=1)
    """A mention whose best score is lower has no match."""
    candidates: int = Field(default=12, ge=2, le=100)
    """How many names a mention is trained against. Up to a third are right."""
    synonyms: NonNegativeInt = 10_000
    """How many of the dictionary's own names are trained on, as if they were mentions."""


class LinkingParameters(Section):
    """What an HTTP request may set."""

    threshold: float | None = Field(default=None, ge=-1, le=1)
    top_k: int | None = Field(default=None, ge=1, le=20)
    """Adds that many `candidates` to each answer."""


class MentionOutcome(NamedTuple):
    """The outcome of one mention. That of a record is a list of these, each stored as a list."""

    correct: int
    among_the_first: int
    seen: int
    has_concept: int


class Linking(EmbeddingTask, IndexedTask, PacksExamples, AddsRecords, CustomReplies):
    """Gives each mention a concept's id, or none.

    A record is one mention or, if its `extra` lists the spans of mentions, a document. Its `answer` has a list of
    concepts for each mention. There is an example for each mention.
    """

    Options = LinkingOptions
    options: LinkingOptions
    Parameters = LinkingParameters
    Kind = Dictionary
    knowledge: Dictionary
    data_keys = ("dictionary",)
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "accuracy_at_5")
    properties = TaskProperties(
        scoring="over all mentions; one that has several concepts is right with any of them", uses_pooler=False
    )

    # Reading

    def read_knowledge(self, data: Data, records: Records) -> Dictionary:
        dictionary = Dictionary.read(data) if data.dictionary else self.knowledge
        if dictionary is None:
            raise InputError("The linking task needs data.dictionary, a file of the concepts' ids and names.")
        labelled = [
            (name, concepts)
            for record in records(self.knowing(dictionary), ["train"])
            for name, concepts in zip(self.names_in(record), record.answer, strict=True)
        ]
        if labelled and not any(concepts for _, concepts in labelled):
            raise InputError(
                "No mention in data.train has an id of the dictionary. Does data.label name the right column?"
            )
        return dictionary.with_mentions((name, own[0]) for name, concepts in labelled for own in concepts)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {
            "text": Column.named("data.text", reading.text, "mention", "text", "name").holding("document"),
            "entities": Column("data.text", ("entities", "spans"), required=False),
        }
        if labelled:
            names = ("concept", "concept_id", "id", "label")
            columns["concept"] = Column.named("data.label", reading.label, *names, required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text = as_text(cells["text"], required=labelled)
        spans = mended = None
        if cells.get("entities") is not None:
            entities, mended = entities_in(cells["entities"], text, self.data_rules)
            spans = [[each.start, each.end, each.labels[0]] for each in entities]
            given = [each.concepts for each in entities]
        elif labelled and cells["concept"] is None:
            raise BadRow("there are no entities, and no concept; name the column of the ids in data.label")
        else:
            given = [concepts_in(parse_cell(cells.get("concept")))]
        if not labelled:
            return Record(text, extra=spans)
        found = [[self.knowledge.find(each) for each in self._single_ids(ids)] for ids in given]
        if not all(map(all, found)):
            mended = "; ".join(filter(None, (mended, _UNKNOWN)))
        return Record(text, answer=[list(filter(None, own)) for own in found], extra=spans, mended=mended)

    def _single_ids(self, ids: Sequence[str]) -> Iterator[str]:
        """The NCBI corpus joins the ids of one mention with a plus."""
        for each in ids:
            if self.knowledge.find(each):
                yield each
            elif each.casefold() not in _NO_CONCEPT:
                yield from each.split("+")

    def names_in(self, record: Record) -> list[str]:
        """Return each mention as a name to look up. An abbreviation that its document defines is spelt out."""
        if record.extra is None:
            return [normalize_name(record.text)]
        defined = abbreviations_in(record.text)
        return [normalize_name(spelt_out(record.text[start:end], defined)) for start, end, *_ in record.extra]

    def added_records(self) -> list[Record]:
        dictionary = self.knowledge
        with_synonyms = [
            Record(name, answer=[[concepts]])
            for name, concepts in dictionary.owners.items()
            if name not in dictionary.seen and len(dictionary.synonyms[concepts[0]]) > 1
        ]
        return random.Random(0).sample(with_synonyms, min(self.options.synonyms, len(with_synonyms)))

    # Training

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        encoded = []
        for record in records:
            names = self.names_in(record) or [""]  # every record needs an example
            examples = self.tokenizer.encode_examples(names)
            if record.answer is not None:
                candidates = map(self._candidates, names, record.answer or [[]])
                examples = [each | own for each, own in zip(examples, candidates, strict=True)]
            is_alone = any(record.answer or ()) and not any(len(each["right"]) for each in examples)
            tokens = max(len(each["input_ids"]) for each in examples)
            encoded.append(Encoded(record, examples, tokens, caution=_NO_SYNONYM if is_alone else None))
        return encoded

    def _candidates(self, name: str, answer: Sequence[Sequence[int]]) -> Example:
        """Choose the right and the wrong names that are spelt most like this one, but never the name itself."""
        dictionary = self.knowledge
        own = dictionary.numbers.get(name, -1)
        overlaps = dictionary.overlaps(name)
        synonyms = {number for concepts in answer for concept in concepts for number in dictionary.synonyms[concept]}
        right = sorted(synonyms - {own}, key=lambda number: (-overlaps[number], number))
        chosen = right[: max(self.options.candidates // 3, 1)]
        wrong = [each for each in _highest(overlaps, self.options.candidates + len(right)) if each not in synonyms]
        chosen += [each for each in wrong if each != own][: self.options.candidates - len(chosen)]
        return {
            "keys": np.array([own, *chosen], dtype=np.int32),
            "overlaps": overlaps[chosen].astype(np.float32),
            "right": np.array(right, dtype=np.int32),
        }

    def pack(self, examples: list[Example]) -> list[Example]:
        """Train on each distinct mention once, if it has a synonym to find."""
        distinct = {(each["keys"].tobytes(), each["right"].tobytes()): each for each in examples if len(each["right"])}
        return list(distinct.values()) or examples[:1]  # a dictionary with no synonyms still gets its vectors

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        candidates = np.concatenate([example["keys"][1:] for example in examples])
        names = self.tokenizer.encode_examples([self.knowledge.names[number] for number in candidates.tolist()])
        counts = [len(example["overlaps"]) for example in examples]
        answers = {
            "keys": torch.from_numpy(np.append([example["keys"][0] for example in examples], candidates)),
            "overlaps": torch.from_numpy(np.concatenate([example["overlaps"] for example in examples])),
            "owners": torch.from_numpy(np.repeat(np.arange(len(examples)), counts)),
            "right": pad([np.append(example["right"], -1) for example in examples], -1),
        }
        answers |= {f"passage_{name}": values for name, values in self.inputs(names).items()}
        return Batch(self.inputs(examples), answers, len(examples))

    def joint_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> torch.Tensor:
        counts = [len(batch.answers["right"]) for batch in batches]
        names = torch.cat([own[count:] for own, count in zip(vectors, counts, strict=True)])
        keys = torch.cat([batch.answers["keys"][count:] for batch, count in zip(batches, counts, strict=True)])
        overlaps = torch.cat([batch.answers["overlaps"] for batch in batches])
        firsts = np.cumsum([0, *counts]).tolist()
        owners = torch.cat([batch.answers["owners"] + first for batch, first in zip(batches, firsts, strict=False)])
        sums = []
        for own, batch, count, first in zip(vectors, batches, counts, firsts, strict=False):
            is_own = owners == torch.arange(first, first + count, device=owners.device)[:, None]
            is_right = (batch.answers["right"][:, :, None] == keys).any(dim=1)
            is_itself = batch.answers["keys"][:count, None] == keys
            logits = self._mixed(own[:count] @ names.T, overlaps * is_own) / self.options.temperature
            logits = logits.masked_fill((is_right & ~is_own) | is_itself, MASKED_LOGIT)
            losses = logits.logsumexp(dim=1) - logits.masked_fill(~is_right, MASKED_LOGIT).logsumexp(dim=1)
            sums.append((losses * (is_right & is_own).any(dim=1)).sum())
        return torch.stack(sums)

    def _mixed(self, cosines: Any, overlaps: Any) -> Any:
        return (1 - self.options.spelling_weight) * cosines + self.options.spelling_weight * overlaps

    # Predicting and scoring

    @property
    def index_size(self) -> int:
        return len(self.knowledge.names)

    def index_rows(self, model: Any, entries: range) -> np.ndarray:
        return np.stack(
            self.infer(model, self.tokenizer.encode_examples(self.knowledge.names[entries.start : entries.stop]))
        )

    def ranked(self, item: Encoded, outputs: Sequence[np.ndarray]) -> list[dict[int, float]]:
        """Return each mention's best concepts in order, with the score of the best name of each."""
        assert self.index is not None
        dictionary = self.knowledge
        names = self.names_in(item.record)
        by_name: dict[str, dict[int, float]] = {}
        for name, vector in zip(names, outputs, strict=False):
            if name not in by_name:
                by_name[name] = {}
                scores = self._mixed(self.index @ vector, dictionary.overlaps(name))
                if name in dictionary.numbers:  # or rounding could put a name with the same tokens first
                    scores = np.minimum(scores, 1 - 1e-6)
                    scores[dictionary.numbers[name]] = 1
                for number in _highest(scores, _RANKED_NAMES) if name else ():
                    for concept in dictionary.owners[dictionary.names[number]]:
                        by_name[name].setdefault(concept, float(scores[number]))
        return [by_name[name] for name in names]

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return dict(self.reply(item, outputs, LinkingParameters()))

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: LinkingParameters) -> Any:
        threshold = self.options.threshold if parameters.threshold is None else parameters.threshold
        links = []
        for ranked in self.ranked(item, outputs):
            best = best_concept(ranked, threshold)
            link: dict[str, Any] = {"id": None, "name": None, "score": max(ranked.values(), default=0.0)}
            link |= {} if best is None else self.knowledge.describe(best)
            if parameters.top_k:
                first = list(ranked.items())[: parameters.top_k]
                link["candidates"] = [self.knowledge.describe(concept) | {"score": score} for concept, score in first]
            links.append(link)
        record = item.record
        if record.extra is None:
            return links[0]
        spans = [{"label": label, "start": a, "end": b, "text": record.text[a:b]} for a, b, label in record.extra]
        return {"entities": [span | link for span, link in zip(spans, links, strict=True)]}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        outcomes = []
        names = self.names_in(item.record)
        for name, ranked, answer in zip(names, self.ranked(item, outputs), item.record.answer, strict=True):
            right = {concept for concepts in answer for concept in concepts} or {None}
            correct = best_concept(ranked, self.options.threshold) in right
            among = correct or not right.isdisjoint(list(ranked)[:_SCORED_CONCEPTS])
            outcomes.append([int(correct), int(among), int(name in self.knowledge.seen), int(bool(answer))])
        return outcomes

    def score(self, outcomes: Sequence[Any]) -> Scores:
        """A score is left out if the split has no mention of its kind."""
        mentions = [MentionOutcome(*each) for outcome in outcomes for each in outcome]
        groups = {
            "accuracy": [each.correct for each in mentions] or [0],
            "accuracy_at_5": [each.among_the_first for each in mentions] or [0],
            "seen_accuracy": [each.correct for each in mentions if each.has_concept and each.seen],
            "unseen_accuracy": [each.correct for each in mentions if each.has_concept and not each.seen],
            "no_match_accuracy": [each.correct for each in mentions if not each.has_concept],
        }
        return Scores({name: statistics.fmean(values) for name, values in groups.items() if values})


def best_concept(ranked: Mapping[int, float], threshold: float) -> int | None:
    return next((concept for concept, score in ranked.items() if score >= threshold), None)


def _highest(scores: np.ndarray, count: int) -> list[int]:
    """Return the places of the highest scores, in order. Of equal ones, the earlier come first."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    places = np.flatnonzero(scores >= least)
    return list(places[np.argsort(-scores[places], kind="stable")][:count].tolist())
