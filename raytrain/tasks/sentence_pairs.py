"""Masked LM on two segments, with BERT's next-sentence prediction or ALBERT's sentence-order prediction.

A block is trimmed to whole sentences and cut between two of them. Ragged ends would give the answer away.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain.config.job import Distill
from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, Batch
from raytrain.tasks.core.distillation import Distillation
from raytrain.tasks.core.language_model import Rngs
from raytrain.tasks.mlm import MaskedLanguageModel

_WITH_A_PAIR_HEAD = ("albert", "bert", "ernie", "megatron-bert", "mobilebert")
Pair = tuple[np.ndarray, np.ndarray]


class SentencePairs(MaskedLanguageModel):
    """A pair's label is 0 if it is as in the text. Its loss weighs as much as all of its masked tokens'."""

    head = "AutoModelForPreTraining"
    metrics = ("loss", "perplexity", "pair_accuracy")

    @abstractmethod
    def spoiled(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        """The pair as it is not in the text. `foil` is another block, or empty."""

    def check(self, config: Any) -> None:
        super().check(config)
        if config.model_type not in _WITH_A_PAIR_HEAD:
            kinds = ", ".join(_WITH_A_PAIR_HEAD)
            raise InputError(f"A {config.model_type} model has no head for pairs. Use task: mlm, or one of {kinds}.")

    def distillation(self, settings: Distill) -> Distillation:
        raise InputError("Only the masked tokens can be distilled. Give the student task: mlm.")

    @property
    def room(self) -> int:
        return self.tokenizer.max_content_length(pair=True)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """A held-out block's foil is the start of the next document."""
        items = super().encode(records)
        foils = [item.examples[0]["input_ids"][: None if len(items) > 1 else 0] for item in (*items[1:], *items[:1])]
        return [
            dataclasses.replace(item, examples=[each | {"foil": foil} for each in item.examples])
            for item, foil in zip(items, foils, strict=True)
        ]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """A training block's foil is the next in its micro-batch, which the shuffle took from anywhere."""
        foils = [each["input_ids"][: None if len(examples) > 1 else 0] for each in (*examples[1:], examples[0])]
        rngs = [rng] * len(examples)
        framed, labels = self._pairs([each | {"foil": foil} for each, foil in zip(examples, foils, strict=True)], rngs)
        batch = self.masked(framed, rngs, self.masker)
        return Batch(batch.inputs, batch.answers | {"pairs": labels}, batch.targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        tokens, pairs = self.at_the_masks(model, batch)[:2]
        pair_losses = cross_entropy(pairs.float(), batch.answers["pairs"], reduction="none")
        logits = self.logits(model, batch) if self.has_its_own("logits") else tokens[0].float()
        return self.row_losses(logits, batch).sum() + (pair_losses * batch.answers["counts"]).sum()

    def tallies(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        """Pairs are judged apart from the masks, so that a document's loss does not depend on its neighbour."""
        of_tokens, (framed, labels) = super().tallies(model, examples, rngs), self._pairs(examples, rngs)
        unmasked = Batch(self.inputs(framed), {"positions": torch.zeros(1, dtype=torch.long)}).to(model.device)
        right = self.at_the_masks(model, unmasked)[1].argmax(dim=1).cpu() == labels
        return np.column_stack([of_tokens, right, labels != IGNORE])

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return {name: value for name, value in super().decode(item, outputs).items() if name != "pair_accuracy"}

    def segments(self, ids: np.ndarray, rng: np.random.Generator) -> Pair:
        """Never at the end of a document. A block with too few sentences is cut between words, and not trimmed."""
        between = ids == self.tokenizer.end_id
        inside = np.flatnonzero(~between[:-1] & ~between[1:]) + 1
        ends = self._edges(ids)
        first, last = (ends[0], ends[-1]) if len(ends) and len(ids) >= self.room // 2 else (0, len(ids))
        if not len(cuts := np.intersect1d(inside, ends[(first < ends) & (ends < last)])):
            first, last, cuts = 0, len(ids), inside[~self.tokenizer.continues_a_word[ids[inside]]]
        cut = rng.choice(cuts) if len(cuts) else last
        return self._bare(ids[first:cut]), self._bare(ids[cut:last])

    def _edges(self, ids: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.tokenizer.ends_a_sentence[ids] | (ids == self.tokenizer.end_id)) + 1

    def _bare(self, ids: np.ndarray) -> np.ndarray:
        text = np.flatnonzero(ids != self.tokenizer.end_id)
        return ids[text[0] : text[-1] + 1] if len(text) else ids[:0]

    def _pairs(self, examples: Sequence[Example], rngs: Rngs) -> tuple[list[Example], torch.Tensor]:
        framed, labels = [], []
        for example, rng in zip(examples, rngs, strict=True):
            pair = self.segments(example["input_ids"], rng)
            other = self.spoiled(pair, example["foil"], rng) if all(map(len, pair)) else None
            labels.append(IGNORE if other is None else int(rng.random() < 0.5))
            framed.append(self.tokenizer.add_special_tokens(*other if other and labels[-1] else pair))
        return framed, torch.tensor(labels)


class NextSentence(SentencePairs):
    least_micro_batch = 2

    def spoiled(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        """The foil's run of whole sentences that is nearest in length, so that the row's shape gives nothing away."""
        edges = self._edges(foil)
        edges = edges if len(edges) > 1 else np.arange(len(foil) + 1)
        lengths = edges - edges[:, None]
        fits = (lengths > 0) & (lengths <= max(len(foil), sum(map(len, pair))) - len(pair[0]))
        misses = np.where(fits, abs(lengths - len(pair[1])), np.inf)
        first, last = rng.choice(np.argwhere(misses == misses.min()))
        second = self._bare(foil[edges[first] : edges[last]])
        return (pair[0], second) if fits.any() and len(second) else None


class SentenceOrder(SentencePairs):
    def spoiled(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        return pair[1], pair[0]
