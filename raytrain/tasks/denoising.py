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
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.language_model import LanguageModel, Rngs
from raytrain.tasks.core.masking import round_at_random
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.core.token_logits import logits_at
from raytrain.tasks.seq2seq import decoder_batch, with_a_decoder, with_start_token


class DenoisingOptions(Section):
    """The depth of a fresh decoder, for a starting model that has none."""

    decoder_layers: PositiveInt | None = None


class SpanCorruptionOptions(DenoisingOptions):
    """How much of a block is hidden, and in spans of what length."""

    mask_rate: float = Field(default=0.15, gt=0, le=0.5)
    span_length: float = Field(default=3, ge=1, le=100)
    """The mean length of a span, in tokens."""


class InfillingOptions(SpanCorruptionOptions):
    """The same options, with BART's share of hidden tokens."""

    mask_rate: float = Field(default=0.3, gt=0, le=0.5)


class Denoising(LanguageModel, CustomArchitecture):
    """A language model whose encoder reads a corrupted block, and whose decoder restores it."""

    options: DenoisingOptions
    head = "AutoModelForSeq2SeqLM"
    properties = TaskProperties(uses_pooler=False, one_state_per_token=False)

    @abstractmethod
    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return what the encoder reads, before special tokens are added, and the decoder's whole target."""

    @classmethod
    def architecture(cls, config: Any, options: DenoisingOptions, tokenizer: Any) -> Any:
        return with_a_decoder(config, options.decoder_layers, tokenizer)

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        sources, targets = zip(*map(self.corrupt, examples, rngs), strict=True)
        framed = map(self.tokenizer.add_special_tokens, sources)
        inputs = self.inputs([example | own for example, own in zip(examples, framed, strict=True)])
        return decoder_batch(inputs, targets, self.tokenizer.pad_id)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, with_start_token(model, batch).inputs, batch.answers["positions"])


class SpanCorruption(Denoising):
    """Each span becomes a sentinel, and the target lists them (Raffel et al., 2020)."""

    Options = SpanCorruptionOptions
    options: SpanCorruptionOptions

    def check(self, config: Any) -> None:
        if not len(self.tokenizer.sentinels):
            raise InputError("The span_corruption task needs T5's tokenizer: this one has no <extra_id_0>.")

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        ids = example["input_ids"]
        sentinels = self.tokenizer.sentinels
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = round_at_random(ordinary.sum() * self.options.mask_rate, rng)
        spans = min(max(round_at_random(budget / self.options.span_length, rng), 1), budget, len(sentinels))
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
    options: InfillingOptions

    def check(self, config: Any) -> None:
        hf.require_a_mask(self.tokenizer)

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        ids = example["input_ids"]
        mask = self.tokenizer.mask_id or 0
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = round_at_random(ordinary.sum() * self.options.mask_rate, rng)
        ends = np.minimum(rng.poisson(self.options.span_length, 2 * budget).cumsum(), budget)
        hidden, empty = scatter(np.diff(ends[: ends.searchsorted(budget) + 1], prepend=0), ordinary, rng)
        kept = ~hidden | _opens(hidden)
        empty = empty[: (~kept).sum()]  # or the block would grow
        source = np.insert(np.where(hidden, mask, ids)[kept], np.cumsum(np.append(0, kept))[empty], mask)
        return source, self.tokenizer.add_special_tokens(ids)["input_ids"]


def scatter(lengths: np.ndarray, ordinary: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Lay spans out over the ordinary tokens, none touching another.

    Return whether each token is in one, and the positions before which those of no length go.
    """
    places = np.flatnonzero(ordinary)
    lengths = lengths.astype(int)
    lengths = rng.permutation(lengths[np.cumsum(lengths + 1) <= len(places) + 1])
    gaps = np.sort(rng.permutation(len(places) - lengths.sum() + 1)[: len(lengths)])
    starts = gaps + np.cumsum(lengths) - lengths
    hidden = np.zeros(len(ordinary), dtype=bool)
    for start, length in zip(starts, lengths, strict=True):
        hidden[places[start : start + length]] = True
    return hidden, np.append(places, len(ordinary))[starts[lengths == 0]]


def _opens(hidden: np.ndarray) -> np.ndarray:
    return np.asarray(hidden & ~np.append(False, hidden)[:-1])
