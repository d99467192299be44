"""Pretraining for an encoder-decoder: T5's span corruption and BART's infilling."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.language_model import LanguageModel, Rngs
from raytrain.tasks.core.masking import rounded
from raytrain.tasks.core.task import logits_at
from raytrain.tasks.seq2seq import started, to_write, with_a_decoder


class DenoisingOptions(Section):
    decoder_layers: PositiveInt | None = None


class SpanCorruptionOptions(DenoisingOptions):
    mask_rate: float = Field(default=0.15, gt=0, le=0.5)
    span_length: float = Field(default=3, ge=1, le=100)
    """The mean, in tokens."""


class InfillingOptions(SpanCorruptionOptions):
    mask_rate: float = Field(default=0.3, gt=0, le=0.5)


class Denoising(LanguageModel):
    head = "AutoModelForSeq2SeqLM"
    uses_pooler = has_one_stream = False

    @abstractmethod
    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """What the encoder reads, before it is framed, and all that the decoder writes."""

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        return with_a_decoder(config, options.decoder_layers, tokenizer)

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        sources, targets = zip(*map(self.corrupt, examples, rngs), strict=True)
        return to_write(self.inputs([*map(self.tokenizer.add_special_tokens, sources)]), targets, self.tokenizer.pad_id)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, started(model, batch).inputs, batch.answers["positions"])


class SpanCorruption(Denoising):
    """Each span becomes a sentinel, and the target lists them (Raffel et al., 2020)."""

    Options = SpanCorruptionOptions

    def check(self, config: Any) -> None:
        if not len(self.tokenizer.sentinels):
            raise InputError("The span_corruption task needs T5's tokenizer: this one has no <extra_id_0>.")

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        ids, sentinels = example["input_ids"], self.tokenizer.sentinels
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = rounded(ordinary.sum() * self.options.mask_rate, rng)
        spans = min(max(rounded(budget / self.options.span_length, rng), 1), budget, len(sentinels))
        cuts = np.sort(rng.permutation(max(budget - 1, 0))[: max(spans - 1, 0)]) + 1
        hidden, _ = scatter(np.diff([0, *cuts, budget])[:spans], ordinary, rng)
        opens = _opens(hidden)
        hidden &= np.cumsum(opens) <= len(sentinels)  # the end of a document can part a span in two
        firsts = np.flatnonzero(opens & hidden)
        source = ids.copy()
        source[firsts] = sentinels[: len(firsts)]
        target = np.insert(ids[hidden], np.cumsum(hidden)[firsts] - 1, sentinels[: len(firsts)])
        return source[~hidden | opens], np.append(target, self.tokenizer.end_id)


class Infilling(Denoising):
    """Each span, perhaps of no tokens, becomes one mask, and the target is the whole text (Lewis et al., 2020)."""

    Options = InfillingOptions

    def check(self, config: Any) -> None:
        hf.require_a_mask(self.tokenizer)

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        ids, mask = example["input_ids"], self.tokenizer.mask_id or 0
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = rounded(ordinary.sum() * self.options.mask_rate, rng)
        ends = np.minimum(rng.poisson(self.options.span_length, 2 * budget).cumsum(), budget)
        hidden, empty = scatter(np.diff(ends[: ends.searchsorted(budget) + 1], prepend=0), ordinary, rng)
        kept = ~hidden | _opens(hidden)
        empty = empty[: (~kept).sum()]  # or the block would grow
        source = np.insert(np.where(hidden, mask, ids)[kept], np.cumsum(np.append(0, kept))[empty], mask)
        return source, self.tokenizer.add_special_tokens(ids)["input_ids"]


def scatter(lengths: np.ndarray, ordinary: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Lay spans out over the ordinary tokens, none touching another.

    Returns whether each token is in one, and the positions before which those of no length go.
    """
    places, lengths = np.flatnonzero(ordinary), lengths.astype(int)
    lengths = rng.permutation(lengths[np.cumsum(lengths + 1) <= len(places) + 1])
    gaps = np.sort(rng.permutation(len(places) - lengths.sum() + 1)[: len(lengths)])
    starts, hidden = gaps + np.cumsum(lengths) - lengths, np.zeros(len(ordinary), dtype=bool)
    for start, length in zip(starts, lengths, strict=True):
        hidden[places[start : start + length]] = True
    return hidden, np.append(places, len(ordinary))[starts[lengths == 0]]


def _opens(hidden: np.ndarray) -> np.ndarray:
    return np.asarray(hidden & ~np.append(False, hidden)[:-1])
