"""ELECTRA (Clark et al., 2020): a small generator fills the masks, and the model tells which tokens it replaced.

The generator reads and writes through the model's own embeddings. It is kept in the weights, under `own_head`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, linear

from raytrain.config.job import Distill
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.distillation import Distillation
from raytrain.tasks.core.language_model import Rngs, tallied
from raytrain.tasks.core.masking import Masker
from raytrain.tasks.core.task import MASKED_LOGIT
from raytrain.tasks.mlm import MaskedLanguageModel, MaskingOptions


class ElectraOptions(MaskingOptions):
    generator_size: float = Field(default=0.25, gt=0, le=1)
    """Its width, as a share of the model's."""
    detection_weight: PositiveFloat = 50


class Generator(nn.Module):
    def __init__(self, config: Any, share: float) -> None:
        super().__init__()
        heads = max(round(config.num_attention_heads * share), 1)
        width = heads * max(round(config.hidden_size * share / heads), 1)
        self.widen = nn.Linear(config.embedding_size, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, config.hidden_dropout_prob, "gelu", batch_first=True)
            for _ in range(config.num_hidden_layers)
        )
        size = config.embedding_size
        self.narrow = nn.Sequential(nn.Linear(width, size), nn.GELU(), nn.LayerNorm(size))
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, embeddings: Any, batch: Batch) -> torch.Tensor:
        states, mask = self.widen(embeddings(batch.inputs["input_ids"])), batch.inputs.get("attention_mask")
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=None if mask is None else mask == 0)
        chosen = self.narrow(states.flatten(0, 1)[batch.answers["positions"]])
        return linear(chosen, embeddings.word_embeddings.weight, self.bias).float()


class Electra(MaskedLanguageModel):
    """A row's mean loss of detection counts once for each of its masked tokens, so that one divisor serves both."""

    Options = ElectraOptions
    head = "AutoModelForPreTraining"
    metrics = ("loss", "generator_loss", "detection_accuracy")

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        if config.model_type != "electra":
            raise InputError(f"The electra task needs an ELECTRA model, and this is {config.model_type}.")
        return config

    def own_head(self, config: Any) -> nn.Module:
        return Generator(config, self.options.generator_size)

    def distillation(self, settings: Distill) -> Distillation:
        raise InputError("The electra task cannot be distilled.")

    def masked(self, framed: Sequence[Example], rngs: Rngs, masker: Masker) -> Batch:
        """What the generator will sample by is drawn here, with the masks."""
        batch = super().masked(framed, rngs, masker)
        draws = [
            rng.random(count, np.float32) for rng, count in zip(rngs, batch.answers["counts"].tolist(), strict=True)
        ]
        return Batch(batch.inputs, batch.answers | {"draws": torch.from_numpy(np.concatenate(draws))}, batch.targets)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = model.own_head(model.base_model.embeddings, batch)
        return logits

    @torch.no_grad()
    def filled(self, logits: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows with the generator's samples in, and where those differ from the text."""
        ordinary = torch.from_numpy(self.tokenizer.is_ordinary).to(logits.device, non_blocking=True)
        sums = logits[:, : len(ordinary)].masked_fill(~ordinary, MASKED_LOGIT).softmax(dim=1).cumsum(dim=1)
        samples = (sums < (1 - batch.answers["draws"][:, None]) * sums[:, -1:]).sum(dim=1)
        ids, positions = batch.inputs["input_ids"], batch.answers["positions"]
        filled, original = (ids.flatten().index_put((positions,), each) for each in (samples, batch.answers["labels"]))
        return filled.view_as(ids), (filled != original).view_as(ids)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        generated, detected, _ = self._losses(model, batch)
        return generated.sum() + detected.sum()

    def tallies(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        batch = self.batch(examples, rngs)
        generated, detected, judged = (each.cpu() for each in self._losses(model, batch.to(model.device)))
        sums, counts = tallied(generated, batch).T
        return np.column_stack([sums + detected.numpy(), counts, sums, counts, judged])

    def _losses(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The generator's for each mask; detection's for each row; and each row's right verdicts and tokens."""
        logits = self.logits(model, batch)
        filled, replaced = self.filled(logits, batch)
        verdicts = model(**batch.inputs | {"input_ids": filled}).logits.float()
        real = batch.inputs.get("attention_mask", torch.ones_like(filled))
        losses = binary_cross_entropy_with_logits(verdicts, replaced.float(), real.float(), reduction="none")
        detected = self.options.detection_weight * batch.answers["counts"] * losses.sum(dim=1) / real.sum(dim=1)
        judged = torch.stack([((verdicts > 0) == replaced) * real, real], dim=2).sum(dim=1)
        return self.row_losses(logits, batch), detected, judged
