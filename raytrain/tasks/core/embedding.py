"""What the tasks share that turn a text into one vector of length 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from torch.nn.functional import normalize

from raytrain.config.section import Section
from raytrain.models import hf, sentence_transformers
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import ModelFiles
from raytrain.tasks.core.grad_cache import GradCacheObjective


class EmbeddingOptions(Section):
    """How a text's states become its vector, and how sharp the loss is."""

    pooling: Literal["mean", "cls"] = "mean"
    temperature: PositiveFloat = 0.05
    """Cosines are divided by it in the loss."""


class EmbeddingTask(GradCacheObjective, ModelFiles):
    """A batch's inputs are its queries. What they are compared with is among its answers, as `passage_...`."""

    options: EmbeddingOptions
    head = "AutoModel"

    @classmethod
    def implied_options(cls, folder: Path) -> dict[str, Any]:
        if sentence_transformers.is_model_folder(folder):
            return {"pooling": sentence_transformers.pooling_of(folder)}
        return {}

    def check(self, config: Any) -> None:
        hf.require_one_stack(config)

    def save(self, folder: Path, config: Any) -> None:
        super().save(folder, config)
        sentence_transformers.write(folder, self.options.pooling, config.hidden_size, self.tokenizer.max_length)

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        states = model(**inputs).last_hidden_state.float()
        mask = inputs["attention_mask"][:, :, None].float()
        return normalize(states[:, 0] if self.options.pooling == "cls" else (states * mask).sum(dim=1), dim=1)

    def vectors(self, model: Any, batch: Batch) -> torch.Tensor:
        passages = {k.removeprefix("passage_"): v for k, v in batch.answers.items() if k.startswith("passage_")}
        return torch.cat([self.forward(model, inputs) for inputs in (batch.inputs, passages) if inputs])
