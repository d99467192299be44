"""Causal language modelling: predict each token from those before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.base import IGNORE, Batch, pad
from raytrain.tasks.language import LanguageModel


class CausalLanguageModel(LanguageModel):
    head = "AutoModelForCausalLM"

    def check(self, config: Any) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
            raise InputError(
                f"A {config.model_type} model sees the tokens that it would have to predict. "
                "Use task: mlm, choose a decoder such as gpt2, or set config.is_decoder: true."
            )

    def document(self, pieces: np.ndarray) -> np.ndarray:
        ids = self.tokenizer.frame(pieces)["input_ids"]
        return ids if ids[-1] == self.tokenizer.end_id else np.append(ids, np.int32(self.tokenizer.end_id))

    def blocks(self, pieces: np.ndarray) -> list[Example]:
        """Each block starts with the last token of the one before, so that only the very first is never a target."""
        length = self.tokenizer.max_length
        return [{"input_ids": pieces[n : n + length]} for n in range(0, max(len(pieces) - 1, 1), length - 1)]

    def join(self, examples: list[Example]) -> np.ndarray:
        return np.concatenate([example["input_ids"][0 if example["opens"][0] else 1 :] for example in examples])

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = pad([np.append(example["input_ids"][1:], IGNORE) for example in examples], IGNORE)
        known = labels != IGNORE
        answers = {"labels": labels, "positions": known.flatten().nonzero()[:, 0], "counts": known.sum(dim=1)}
        return Batch(self.inputs(examples), answers, int(known.sum()))

    def target_losses(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = model(**batch.inputs, use_cache=False).logits
        losses = cross_entropy(logits.flatten(0, 1).float(), batch.answers["labels"].flatten(), reduction="none")
        return losses[batch.answers["positions"]]

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = model(**batch.inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.answers["positions"]].float()

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"].flatten()[batch.answers["positions"]], reduction="none")
