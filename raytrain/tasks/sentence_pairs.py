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

from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, Batch
from raytrain.tasks.core.language_model import Rngs
from raytrain.tasks.core.overrides import must_call
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.mlm import MaskedLanguageModel

_WITH_A_PAIR_HEAD = ("albert", "bert", "ernie", "megatron-bert", "mobilebert")
Pair = tuple[np.ndarray, np.ndarray]


class SentencePairs(MaskedLanguageModel):
    """Masked LM on a pair of segments, which the model also classifies.

    A pair's label is 0 if it is as in the text. Its loss weighs as much as that of all its masked tokens. An example's
    `foil` is another block, from which a wrong second segment can be taken.
    """

    head = "AutoModelForPreTraining"
    metrics = ("loss", "perplexity", "pair_accuracy")
    properties = TaskProperties(why_no_student="Only the masked tokens can be distilled. Give the student task: mlm.")

    @abstractmethod
    def negative_pair(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        """Return a pair that is not as in the text, or None if none can be made. `foil` may be empty."""

    def check(self, config: Any) -> None:
        super().check(config)
        if config.model_type not in _WITH_A_PAIR_HEAD:
            kinds = ", ".join(_WITH_A_PAIR_HEAD)
            raise InputError(f"A {config.model_type} model has no head for pairs. Use task: mlm, or one of {kinds}.")

    @property
    def block_length(self) -> int:
        return self.tokenizer.max_content_length(pair=True)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """A held-out block's foil is the start of the next document."""
        items = super().encode(records)
        foils = _foils([item.examples[0]["input_ids"] for item in items])
        return [
            dataclasses.replace(item, examples=[each | {"foil": foil} for each in item.examples])
            for item, foil in zip(items, foils, strict=True)
        ]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """A training block's foil is the next in its micro-batch, which the shuffle took from anywhere."""
        foils = _foils([example["input_ids"] for example in examples])
        rngs = [rng] * len(examples)
        framed, labels = self._pairs([each | {"foil": foil} for each, foil in zip(examples, foils, strict=True)], rngs)
        batch = self.masked(framed, rngs, self.masker)
        return Batch(batch.inputs, batch.answers | {"pairs": labels}, batch.targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        tokens, pairs = self.forward_at_masks(model, batch)[:2]
        pair_losses = cross_entropy(pairs.float(), batch.answers["pairs"], reduction="none")
        logits = self.logits(model, batch) if must_call(self, "logits") else tokens[0].float()
        return self.row_losses(logits, batch).sum() + (pair_losses * batch.answers["counts"]).sum()

    def metric_sums(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        """Pairs are judged apart from the masks, so that a document's loss does not depend on its neighbour."""
        of_tokens = super().metric_sums(model, examples, rngs)
        framed, labels = self._pairs(examples, rngs)
        unmasked = Batch(self.inputs(framed), {"positions": torch.zeros(1, dtype=torch.long)}).to(model.device)
        right = self.forward_at_masks(model, unmasked)[1].argmax(dim=1).cpu() == labels
        return np.column_stack([of_tokens, right, labels != IGNORE])

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return {name: value for name, value in super().decode(item, outputs).items() if name != "pair_accuracy"}

    def segments(self, ids: np.ndarray, rng: np.random.Generator) -> Pair:
        """Cut a block in two between sentences, and never at the end of a document.

        A block with too few sentences is cut between words, and is not trimmed.
        """
        between = ids == self.tokenizer.end_id
        inside = np.flatnonzero(~between[:-1] & ~between[1:]) + 1
        ends = self._sentence_ends(ids)
        first, last = (ends[0], ends[-1]) if len(ends) and len(ids) >= self.block_length // 2 else (0, len(ids))
        cuts = np.intersect1d(inside, ends[(first < ends) & (ends < last)])
        if not len(cuts):
            first, last = 0, len(ids)
            cuts = inside[~self.tokenizer.continues_a_word[ids[inside]]]
        cut = rng.choice(cuts) if len(cuts) else last
        return self._stripped(ids[first:cut]), self._stripped(ids[cut:last])

    def _sentence_ends(self, ids: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.tokenizer.ends_a_sentence[ids] | (ids == self.tokenizer.end_id)) + 1

    def _stripped(self, ids: np.ndarray) -> np.ndarray:
        """Return the tokens without any end tokens at either side."""
        text = np.flatnonzero(ids != self.tokenizer.end_id)
        return ids[text[0] : text[-1] + 1] if len(text) else ids[:0]

    def _pairs(self, examples: Sequence[Example], rngs: Rngs) -> tuple[list[Example], torch.Tensor]:
        framed = []
        labels = []
        for example, rng in zip(examples, rngs, strict=True):
            pair = self.segments(example["input_ids"], rng)
            other = self.negative_pair(pair, example["foil"], rng) if all(map(len, pair)) else None
            if other is None:
                labels.append(IGNORE)
            elif rng.random() < 0.5:
                labels.append(1)
                pair = other
            else:
                labels.append(0)
            framed.append(self.tokenizer.add_special_tokens(*pair))
        return framed, torch.tensor(labels)


class NextSentence(SentencePairs):
    """BERT's objective: the second segment may come from another block."""

    properties = dataclasses.replace(SentencePairs.properties, min_micro_batch=2)

    def negative_pair(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        """Take the foil's run of whole sentences that is nearest in length, so that the shape gives nothing away."""
        edges = self._sentence_ends(foil)
        edges = edges if len(edges) > 1 else np.arange(len(foil) + 1)
        lengths = edges - edges[:, None]
        fits = (lengths > 0) & (lengths <= max(len(foil), sum(map(len, pair))) - len(pair[0]))
        misses = np.where(fits, abs(lengths - len(pair[1])), np.inf)
        first, last = rng.choice(np.argwhere(misses == misses.min()))
        second = self._stripped(foil[edges[first] : edges[last]])
        return (pair[0], second) if fits.any() and len(second) else None


class SentenceOrder(SentencePairs):
    """ALBERT's objective: the two segments may have changed places."""

    def negative_pair(self, pair: Pair, foil: np.ndarray, rng: np.random.Generator) -> Pair | None:
        return pair[1], pair[0]


def _foils(blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the next block for each, and the first for the last. A block that is alone gets an empty one."""
    if len(blocks) == 1:
        return [blocks[0][:0]]
    return [*blocks[1:], *blocks[:1]]
