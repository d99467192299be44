"""XLNet's permutation LM (Yang et al., 2019): predict the last tokens of a random order, each from those before it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from pydantic import Field

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.core.batch import Batch, pad
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.language_model import LanguageModel, Rngs, answers_for
from raytrain.tasks.core.masking import round_at_random
from raytrain.tasks.core.task import TaskProperties


class PermutationOptions(Section):
    """The share of a block's tokens to predict."""

    mask_rate: float = Field(default=1 / 6, gt=0, lt=1)


class PermutationLanguageModel(LanguageModel, CustomArchitecture):
    """Predicts tokens in a random order. Unlike XLNet's own training, it keeps no memory of earlier blocks."""

    Options = PermutationOptions
    options: PermutationOptions
    head = "AutoModelForCausalLM"
    properties = TaskProperties(one_state_per_token=False)

    @classmethod
    def architecture(cls, config: Any, options: PermutationOptions, tokenizer: Any) -> Any:
        if config.model_type != "xlnet":
            raise InputError(f"The permutation task needs an XLNet model, and this is {config.model_type}.")
        if tokenizer("a").input_ids[-1] != tokenizer.cls_token_id:
            config.summary_type = "first"  # for a classifier that starts from it
        return config

    def order(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the positions to predict, in the order in which they come to be seen."""
        candidates = np.flatnonzero(self.tokenizer.is_ordinary[ids])
        return rng.permutation(candidates)[: round_at_random(len(candidates) * self.options.mask_rate, rng)]

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        framed = [self.tokenizer.add_special_tokens(example["input_ids"]) for example in examples]
        rows = [example["input_ids"] for example in framed]
        orders = list(map(self.order, rows, rngs))
        inputs = self.inputs(framed)
        turns = torch.zeros_like(inputs["input_ids"])
        for own, order in zip(turns, orders, strict=True):
            own[order] = torch.arange(len(order)) + 1
        wanted = pad([np.append(order, -1) for order in orders], -1)
        answers = answers_for(rows, orders, 0) | {"turns": turns, "wanted": wanted}
        answers["positions"] = (wanted >= 0).flatten().nonzero()[:, 0]
        return Batch(inputs, answers, len(answers["labels"]))

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        turns = batch.answers["turns"]
        wanted = batch.answers["wanted"]
        unseen = (turns[:, None, :] > 0) & (turns[:, None, :] >= turns[:, :, None])
        mapping = wanted[:, :, None] == torch.arange(turns.shape[1], device=turns.device)
        masks = {"perm_mask": unseen.to(model.dtype), "target_mapping": mapping.to(model.dtype)}
        # With weights in 16 bits, as under ZeRO, XLNet's two streams would meet positions that are in float32.
        with nullcontext() if model.dtype == torch.float32 else torch.autocast(turns.device.type, model.dtype):
            logits: torch.Tensor = model(**batch.inputs, **masks, use_mems=False).logits
        return logits.flatten(0, 1)[batch.answers["positions"]].float()
