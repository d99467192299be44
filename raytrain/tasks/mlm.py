"""Masked language modelling, with fresh masks each time a block is seen."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch.nn.functional import cross_entropy

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.base import Batch
from raytrain.tasks.language import LanguageModel


class MaskingOptions(Section):
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of tokens to predict. Of those, 80% become the mask, 10% a random token and 10% stay."""


class MaskedLanguageModel(LanguageModel):
    Options = MaskingOptions
    head = "AutoModelForMaskedLM"

    def check(self, config: Any) -> None:
        if self.tokenizer.mask_id is None:
            raise InputError("Masked LM needs a tokenizer with a mask token, and this one has none.")

    def blocks(self, pieces: np.ndarray) -> list[Example]:
        room = self.tokenizer.room()
        return [self.tokenizer.frame(pieces[start : start + room]) for start in range(0, max(len(pieces), 1), room)]

    def join(self, examples: list[Example]) -> np.ndarray:
        before = self.tokenizer.prefix_length
        after = self.tokenizer.max_length - self.tokenizer.room() - before
        separator = np.array([self.tokenizer.end_id], dtype=np.int32)
        parts: list[np.ndarray] = []
        for example in examples:
            ids = example["input_ids"]
            parts += [separator] * bool(parts and example["opens"][0]) + [ids[before : len(ids) - after]]
        return np.concatenate(parts)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self._masked(examples, [rng] * len(examples))

    def evaluation_batch(self, examples: Sequence[Example]) -> Batch:
        """A block's masks follow from its content, so every evaluation of it is the same test."""
        seeds = [zlib.crc32(example["input_ids"].tobytes()) for example in examples]
        return self._masked(examples, [np.random.default_rng(seed) for seed in seeds])

    def corrupt(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The model's input, and the positions to predict."""
        candidates = np.flatnonzero(self._is_ordinary[ids])
        count = int(len(candidates) * self.options.mask_rate + rng.random())  # rounds up as often as it should
        chosen = np.sort(rng.permutation(candidates)[:count])
        draw = rng.random(len(chosen))
        others = self._ordinary_ids[rng.integers(len(self._ordinary_ids), size=len(chosen))]
        corrupted = ids.copy()
        corrupted[chosen] = np.where(draw < 0.8, self.tokenizer.mask_id or 0, np.where(draw < 0.9, others, ids[chosen]))
        return corrupted, chosen

    def target_losses(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        # A head works position by position, so it can be handed the chosen ones alone. Projecting the rest onto the
        # vocabulary is most of the work of a small model.
        def keep_chosen(_module: Any, _inputs: Any, output: Any) -> Any:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[batch.answers["positions"]][None]
            return output

        with model.base_model.register_forward_hook(keep_chosen):
            logits: torch.Tensor = model(**batch.inputs).logits
        return logits.flatten(0, 1).float()

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none")

    def _masked(self, examples: Sequence[Example], rngs: Sequence[np.random.Generator]) -> Batch:
        rows = [example["input_ids"] for example in examples]
        corrupted, chosen = zip(*map(self.corrupt, rows, rngs), strict=True)
        width = max(map(len, rows))
        answers = {
            "positions": np.concatenate([row * width + positions for row, positions in enumerate(chosen)]),
            "labels": np.concatenate([ids[positions] for ids, positions in zip(rows, chosen, strict=True)]),
            "counts": np.array([len(positions) for positions in chosen]),
        }
        tensors = {name: torch.from_numpy(values).long() for name, values in answers.items()}
        return Batch(self.inputs([{"input_ids": ids} for ids in corrupted]), tensors, len(answers["labels"]))

    @functools.cached_property
    def _is_ordinary(self) -> np.ndarray:
        return ~np.isin(np.arange(self.tokenizer.size), self.tokenizer.special_ids)

    @functools.cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self._is_ordinary)
