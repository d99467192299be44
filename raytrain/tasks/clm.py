"""Causal language modelling: predict each token from those before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain.data.records import Example
from raytrain.tasks import pretrained
from raytrain.tasks.base import IGNORE, Batch, Task, pad
from raytrain.tasks.completion import Completion
from raytrain.tasks.language import LanguageModel


class CausalLanguageModel(LanguageModel):
    head = "AutoModelForCausalLM"

    def check(self, config: Any) -> None:
        pretrained.refuse_an_encoder(config)

    def for_route(self, route: str) -> Task | None:
        return Completion(self.tokenizer, Completion.Options()).for_route(route)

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
