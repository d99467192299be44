"""Masked language modelling, with fresh masks each time a block is seen."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.language_model import LanguageModel, Rngs, answers_for
from raytrain.tasks.core.masking import Masker, Unit


class MaskingOptions(Section):
    """How much of a block is masked, and in what units."""

    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of tokens to predict."""
    masking: Unit = "token"
    term_share: float = Field(default=0.5, ge=0, le=1)
    """The share of those that goes first to `data.terms`."""


@dataclasses.dataclass(frozen=True)
class MaskedLanguageModel(LanguageModel):
    """Predicts masked tokens. It is always scored on single tokens, so that ways of masking can be compared."""

    Options: ClassVar[type[Section]] = MaskingOptions
    options: MaskingOptions
    head = "AutoModelForMaskedLM"

    terms: Sequence[str] = ()

    def check(self, config: Any) -> None:
        hf.require_a_mask(self.tokenizer)

    def with_terms(self, terms: Sequence[str]) -> Self:
        """Return this task with the terms of `data.terms`, which are masked whole and first."""
        return dataclasses.replace(self, terms=terms)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self.masked(self.framed(examples), [rng] * len(examples), self.masker)

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        return self.masked(self.framed(examples), rngs, self._plain_masker)

    def framed(self, examples: Sequence[Example]) -> list[Example]:
        """Add the special tokens to each block."""
        return [self.tokenizer.add_special_tokens(example["input_ids"]) for example in examples]

    def masked(self, framed: Sequence[Example], rngs: Rngs, masker: Masker) -> Batch:
        """Make a batch of rows that have their special tokens, by masking each with its own generator."""
        rows = [example["input_ids"] for example in framed]
        corrupted, chosen = zip(*map(masker.corrupt, rows, rngs), strict=True)
        inputs = self.inputs([each | {"input_ids": ids} for each, ids in zip(framed, corrupted, strict=True)])
        answers = answers_for(rows, chosen, max(map(len, rows)))
        return Batch(inputs, answers, len(answers["labels"]))

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = self.forward_at_masks(model, batch)[0]
        return logits.flatten(0, 1).float()

    def forward_at_masks(self, model: Any, batch: Batch) -> Any:
        """Run the model, with its head applied to the masked positions alone."""

        # A head works position by position, so it can be handed the chosen ones alone. Projecting the rest onto the
        # vocabulary is most of the work of a small model.
        def keep_chosen(_module: Any, _inputs: Any, output: Any) -> Any:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[batch.answers["positions"]][None]
            return output

        with model.base_model.register_forward_hook(keep_chosen):
            return model(**batch.inputs)

    @functools.cached_property
    def masker(self) -> Masker:
        options = self.options
        return Masker(self.tokenizer, options.mask_rate, options.masking, self.terms, options.term_share)

    @functools.cached_property
    def _plain_masker(self) -> Masker:
        return Masker(self.tokenizer, self.options.mask_rate)
