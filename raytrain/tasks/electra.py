"""ELECTRA (Clark et al., 2020): a small generator fills the masks, and the model tells which tokens it replaced.

The generator reads and writes through the model's own embeddings. It is kept in the weights, under `own_head`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, linear

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.language_model import Rngs, sums_by_row
from raytrain.tasks.core.masking import Masker
from raytrain.tasks.core.task import MASKED_LOGIT, TaskProperties
from raytrain.tasks.mlm import MaskedLanguageModel, MaskingOptions


class ElectraOptions(MaskingOptions):
    """The options of masking, the size of the generator, and the weight of the two losses."""

    generator_size: float = Field(default=0.25, gt=0, le=1)
    """The generator's width, as a share of the model's."""
    detection_weight: PositiveFloat = 50


class Generator(nn.Module):
    """A small masked language model, which shares the embeddings of the model that it trains."""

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
        states = self.widen(embeddings(batch.inputs["input_ids"]))
        mask = batch.inputs.get("attention_mask")
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=None if mask is None else mask == 0)
        chosen = self.narrow(states.flatten(0, 1)[batch.answers["positions"]])
        return linear(chosen, embeddings.word_embeddings.weight, self.bias).float()


class _Losses(NamedTuple):
    generator: torch.Tensor
    """One for each mask."""
    detection: torch.Tensor
    """One for each row."""
    accuracy_sums: torch.Tensor
    """For each row, the number of tokens that were judged rightly, and the number of its tokens."""


class Electra(MaskedLanguageModel, CustomArchitecture):
    """Detects replaced tokens, and trains the generator that replaces them.

    A row's mean loss of detection counts once for each of its masked tokens, so that one divisor serves both losses.
    """

    Options = ElectraOptions
    options: ElectraOptions
    properties = TaskProperties(why_no_student="The electra task cannot be distilled.")
    head = "AutoModelForPreTraining"
    metrics = ("loss", "generator_loss", "detection_accuracy")

    @classmethod
    def architecture(cls, config: Any, options: ElectraOptions, tokenizer: Any) -> Any:
        if config.model_type != "electra":
            raise InputError(f"The electra task needs an ELECTRA model, and this is {config.model_type}.")
        return config

    def own_head(self, config: Any) -> nn.Module:
        return Generator(config, self.options.generator_size)

    def masked(self, framed: Sequence[Example], rngs: Rngs, masker: Masker) -> Batch:
        """Mask the rows, and also draw the random numbers by which the generator will sample."""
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
        """Return the rows with the generator's samples in, and where those differ from the text."""
        ordinary = torch.from_numpy(self.tokenizer.is_ordinary).to(logits.device, non_blocking=True)
        sums = logits[:, : len(ordinary)].masked_fill(~ordinary, MASKED_LOGIT).softmax(dim=1).cumsum(dim=1)
        samples = (sums < (1 - batch.answers["draws"][:, None]) * sums[:, -1:]).sum(dim=1)
        ids = batch.inputs["input_ids"]
        positions = batch.answers["positions"]
        filled, original = (ids.flatten().index_put((positions,), each) for each in (samples, batch.answers["labels"]))
        return filled.view_as(ids), (filled != original).view_as(ids)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        losses = self._losses(model, batch)
        return losses.generator.sum() + losses.detection.sum()

    def metric_sums(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        batch = self.batch(examples, rngs)
        losses = self._losses(model, batch.to(model.device))
        sums, counts = sums_by_row(losses.generator, batch).T
        totals = sums + losses.detection.cpu().numpy()
        return np.column_stack([totals, counts, sums, counts, losses.accuracy_sums.cpu()])

    def _losses(self, model: Any, batch: Batch) -> _Losses:
        logits = self.logits(model, batch)
        filled, replaced = self.filled(logits, batch)
        detections = model(**batch.inputs | {"input_ids": filled}).logits.float()
        real = batch.inputs.get("attention_mask", torch.ones_like(filled))
        losses = binary_cross_entropy_with_logits(detections, replaced.float(), real.float(), reduction="none")
        detected = self.options.detection_weight * batch.answers["counts"] * losses.sum(dim=1) / real.sum(dim=1)
        judged = torch.stack([((detections > 0) == replaced) * real, real], dim=2).sum(dim=1)
        return _Losses(self.row_losses(logits, batch), detected, judged)
