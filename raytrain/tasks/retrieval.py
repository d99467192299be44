"""Sentence embeddings, for finding the passages that answer a query.

In training, a query must pick its passage out of all the passages of the step, whichever worker has them. In scoring,
out of all those of its split, or of the whole collection.
"""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill
from raytrain.config.section import Section
from raytrain.data.cells import parse_cell
from raytrain.data.io.collection import PASSAGE
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.metrics.ranking import RANKING, rank_scores, ranks_of
from raytrain.tasks.core.batch import IGNORE, Batch, bundle, pad, unbundle
from raytrain.tasks.core.capabilities import CustomReplies, OpenAIRoutes, SampleRecord, SettlesOutcomes
from raytrain.tasks.core.distillation import DistillableTask, Distillation
from raytrain.tasks.core.embedding import EmbeddingOptions, EmbeddingTask
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.task import MASKED_LOGIT, Scores, Task, TaskProperties

MAX_NEGATIVES = 8


class RetrievalOptions(EmbeddingOptions):
    """The options of `retrieval`."""


class _Embedded(NamedTuple):
    """What `judge` knows of one record. It travels between workers as a list, and `settle` then ranks it."""

    query: list[Any] | None
    """Its key and its vector in base64, or None for a passage of a collection."""
    gains: list[Any]
    """The key and the gain of each relevant passage."""
    passages: list[list[Any]]
    """The key and the vector of each passage."""


class Retrieval(EmbeddingTask, SettlesOutcomes, SampleRecord, CustomReplies, OpenAIRoutes, DistillableTask):
    """Embeds a text. A record's `answer` lists passages, each with its gain, which is 0 for a hard negative.

    An example bundles the query with one of its relevant passages and with its hard negatives. A text is known by its
    hash, its *key*, so that a passage that is relevant to a query never serves as that query's negative.
    """

    Options = RetrievalOptions
    options: RetrievalOptions
    metrics = RANKING
    properties = TaskProperties(
        scoring="by cosine, among the passages of the split or of its collection; nDCG with linear gains, as trec_eval",
        uses_pooler=False,
    )

    def default_format(self, suffix: str) -> str | None:
        return "squad" if suffix == ".json" else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "query", "question", "anchor", "text")}
        if labelled:
            chosen = reading.text_pair or reading.target or reading.label
            columns["right"] = Column.named("data.text_pair", chosen, "positive", "pos", "passage", "context")
            columns["wrong"] = Column("data.text_pair", ("negative", "negatives", "neg"), required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text = as_text(cells["text"], "query", required=labelled)
        if not labelled:
            return Record(text)
        passages, negatives = (
            cells[role] if self.data_rules == 1 else parse_cell(cells[role]) for role in ("right", "wrong")
        )
        right = _passages(passages)
        if not right:
            raise BadRow("the passage is empty")
        wrong = [passage for passage in _passages(negatives) if passage not in right][:MAX_NEGATIVES]
        return Record(text, answer=[*map(list, right.items()), *([passage, 0] for passage in wrong)])

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b")

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        texts = list({text: None for each in records for text in (each.text, *(text for text, _ in each.answer or ()))})
        room = self.tokenizer.max_content_length()
        encoded = []
        tokenized = dict(zip(texts, self.tokenizer.encode_truncated(texts, room), strict=True))
        for record in records:
            right = [text for text, gain in record.answer or () if gain]
            wrong = [text for text, gain in record.answer or () if not gain]
            groups = [[record.text, text, *wrong] for text in right] if right else [[record.text]]
            examples = [
                bundle([self.tokenizer.add_special_tokens(tokenized[text][0]) for text in group])
                | {
                    "keys": np.array([*map(_key, group)], dtype=np.int64),
                    "relevant": np.array([*map(_key, right)], dtype=np.int64),
                }
                for group in groups
            ]
            longest = max(tokenized[text][1] for text in (record.text, *right, *wrong))
            encoded.append(Encoded(record, examples, longest + self.tokenizer.max_length - room, longest > room))
        return encoded

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Queries are short and passages long, so each kind is padded by itself. The queries' vectors come first."""
        parts = [unbundle(example) for example in examples]
        passages = [each for own in parts for each in own[1:]]
        counts = np.array([len(own) - 1 for own in parts])
        answers = {
            "keys": torch.from_numpy(_queries_first([example["keys"] for example in examples])),
            "wanted": torch.from_numpy(np.where(counts, counts.cumsum() - counts, IGNORE)),
            "relevant": pad([np.append(example["relevant"], -1) for example in examples], -1),
        }
        if passages:
            answers |= {f"passage_{name}": values for name, values in self.inputs(passages).items()}
        return Batch(self.inputs([own[0] for own in parts]), answers, len(examples))

    def query_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> list[torch.Tensor]:
        """Return, for each micro-batch, the loss of each query. It is 0 for a text that has no passage."""
        counts = [len(batch.answers["wanted"]) for batch in batches]
        passages = torch.cat([own[count:] for own, count in zip(vectors, counts, strict=True)])
        keys = torch.cat([batch.answers["keys"][count:] for batch, count in zip(batches, counts, strict=True)])
        # A query may come in several rows, each with some of its passages.
        queries = torch.cat([batch.answers["keys"][:count] for batch, count in zip(batches, counts, strict=True)])
        right = torch.cat([(batch.answers["relevant"][:, :, None] == keys).any(dim=1) for batch in batches])
        right = (queries[:, None] == queries).float() @ right.float() > 0
        losses = []
        before = 0
        for own, batch, count, own_right in zip(vectors, batches, counts, right.split(counts), strict=True):
            wanted = torch.where(batch.answers["wanted"] == IGNORE, IGNORE, batch.answers["wanted"] + before)
            others = torch.arange(len(keys), device=keys.device) != wanted[:, None]
            logits = (own[:count] @ passages.T / self.options.temperature).masked_fill(own_right & others, MASKED_LOGIT)
            losses.append(cross_entropy(logits, wanted, reduction="none"))
            before += len(own) - count
        return losses

    def joint_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> torch.Tensor:
        return torch.stack([losses.sum() for losses in self.query_losses(vectors, batches)])

    def distillation(self, settings: Distill) -> Distillation:
        return _SimilarityDistillation(self, settings)

    @property
    def blank_answer(self) -> list[Any]:
        return []

    def for_route(self, route: str) -> Task | None:
        return self if route == "embeddings" else None

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"embedding": outputs[0][0].tolist()} | flag_truncation(item)

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Section) -> Any:
        return outputs[0][0].tolist()

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        keys = np.concatenate([example["keys"] for example in item.examples]).tolist()
        vectors = [base64.b64encode(vector.tobytes()).decode() for vector in np.concatenate(outputs)]
        texts = [[key, vector] for key, vector in zip(keys, vectors, strict=True)]
        if item.record.extra == PASSAGE:
            return list(_Embedded(query=None, gains=[], passages=texts[:1]))
        gains = [[_key(text), gain] for text, gain in item.record.answer if gain]
        per_example = len(item.examples[0]["keys"])  # each example starts with the query
        return list(_Embedded(texts[0], gains, [text for number, text in enumerate(texts) if number % per_example]))

    def settle(self, outcomes: list[Any]) -> list[Any]:
        """Return each query's scores, in the order of `metrics`. Records that have the same query count as one."""
        read = [_Embedded(*outcome) for outcome in outcomes]
        known = dict(sorted({key: vector for outcome in read for key, vector in outcome.passages}.items()))
        rows = {key: row for row, key in enumerate(known)}
        passages = np.stack([_decoded(vector) for vector in known.values()])
        vectors: dict[int, str] = {}
        gains: dict[int, dict[int, float]] = {}
        for outcome in read:
            if outcome.query:
                key, vector = outcome.query
                vectors.setdefault(key, vector)
                gains.setdefault(key, {}).update(outcome.gains)
        settled = []
        for query, relevant in gains.items():
            cosines = passages @ _decoded(vectors[query])
            scores = rank_scores(ranks_of(cosines)[[rows[key] for key in relevant]], np.array([*relevant.values()]))
            settled.append(scores if np.isfinite(cosines).all() else [math.nan] * len(scores))
        return settled

    def score(self, outcomes: Sequence[Any]) -> Scores:
        return Scores(dict(zip(self.metrics, np.array(outcomes, dtype=float).mean(axis=0).tolist(), strict=True)))


class _SimilarityDistillation(GradCacheObjective, Distillation):
    """The student learns how near the teacher puts each query to every other text of the step. Widths may differ."""

    supports_hidden = False
    _task: Retrieval

    def teacher_input(self, record: Record) -> Record:
        return record

    def soft_targets(
        self, item: Encoded, teacher: Task, teacher_item: Encoded, outputs: Sequence[Any]
    ) -> list[np.ndarray]:
        return [vectors.flatten() for vectors in outputs]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = self._task.collate(examples, rng)
        soft = _queries_first([example["soft"].reshape(len(example["keys"]), -1) for example in examples])
        return Batch(batch.inputs, batch.answers | {"soft": torch.from_numpy(soft)}, batch.targets)

    def vectors(self, model: Any, batch: Batch) -> torch.Tensor:
        return self._task.vectors(model, batch)

    def joint_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> torch.Tensor:
        ours = torch.cat(list(vectors))
        theirs = torch.cat([batch.answers["soft"] for batch in batches])
        keys = torch.cat([batch.answers["keys"] for batch in batches])
        sums = []
        for own, batch, gold in zip(vectors, batches, self._task.query_losses(vectors, batches), strict=True):
            itself = batch.answers["keys"][: len(gold), None] == keys
            given, wanted = (
                (queries[: len(gold)] @ others.T / self._task.options.temperature).masked_fill(itself, MASKED_LOGIT)
                for queries, others in ((own, ours), (batch.answers["soft"], theirs))
            )
            soft = self._soft_losses(given, wanted)
            share = self._settings.gold * (batch.answers["wanted"] != IGNORE)
            sums.append(((1 - share) * soft + share * gold).sum())
        return torch.stack(sums)


def _decoded(vector: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(vector), dtype=np.float32)


def _passages(cell: Any) -> dict[str, float]:
    """Read each passage's gain from texts, or from objects with a `text` and maybe a `gain`."""
    found = {}
    for each in cell if isinstance(cell, list) else [cell]:
        value, gain = (each.get("text"), each.get("gain", 1)) if isinstance(each, dict) else (each, 1)
        try:
            text = as_text(value, "passage", required=False)
            if text.strip() and 0 < float(gain) < math.inf:
                found[text] = float(gain)
        except (TypeError, ValueError):
            raise BadRow("a passage's gain is not a number") from None
    return found


def _queries_first(groups: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([*(group[:1] for group in groups), *(group[1:] for group in groups)])


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
