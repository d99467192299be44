"""SpanBERT (Joshi et al., 2020): masked spans, whose tokens are also predicted from the two tokens around them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from raytrain.data.records import Example
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.language_model import Rngs, sums_by_row
from raytrain.tasks.core.masking import Masker, Unit
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.mlm import MaskedLanguageModel, MaskingOptions

_PLACES = 32
_PLACE_WIDTH = 200


class SpanBertOptions(MaskingOptions):
    """The options of masked LM, with spans by default."""

    masking: Unit = "span"


class BoundaryHead(nn.Module):
    """Makes a state for a masked token from its span's two neighbours and its place in the span."""

    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        self.places = nn.Embedding(_PLACES, _PLACE_WIDTH)
        self.first = nn.Sequential(nn.Linear(2 * width + _PLACE_WIDTH, width), nn.GELU(), nn.LayerNorm(width))
        self.second = nn.Sequential(nn.Linear(width, embedding_width), nn.GELU(), nn.LayerNorm(embedding_width))

    def forward(self, neighbours: torch.Tensor, places: torch.Tensor) -> Any:
        return self.second(self.first(torch.cat([neighbours.flatten(1), self.places(places)], dim=1)))


class SpanBert(MaskedLanguageModel):
    """A batch's answers also have each masked token's `neighbours`, as flat positions, and its `places`."""

    Options = SpanBertOptions
    options: SpanBertOptions
    metrics = ("loss", "perplexity", "boundary_loss")
    lower_is_better = MaskedLanguageModel.lower_is_better | {"boundary_loss"}
    properties = TaskProperties(why_no_student="The spanbert task cannot be distilled. Give the student task: mlm.")

    def own_head(self, config: Any) -> nn.Module:
        return BoundaryHead(config.hidden_size, getattr(config, "embedding_size", config.hidden_size))

    def masked(self, framed: Sequence[Example], rngs: Rngs, masker: Masker) -> Batch:
        """Spans that touch count as one."""
        batch = super().masked(framed, rngs, masker)
        width = batch.inputs["input_ids"].shape[1]
        positions = batch.answers["positions"].numpy()
        rows = positions // width
        opens = (np.diff(positions, prepend=-2) != 1) | (np.diff(rows, prepend=-1) != 0)
        spans = np.cumsum(opens) - 1
        firsts, lasts = positions[opens][spans], positions[np.roll(opens, -1)][spans]
        ends = rows * width + np.array([len(example["input_ids"]) for example in framed])[rows] - 1
        neighbours = np.column_stack([np.maximum(firsts - 1, rows * width), np.minimum(lasts + 1, ends)])
        added = {"neighbours": neighbours, "places": np.minimum(positions - firsts, _PLACES - 1)}
        return dataclasses.replace(
            batch, answers=batch.answers | {name: torch.from_numpy(each) for name, each in added.items()}
        )

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        of_masks, of_boundaries = self._losses(model, batch)
        return of_masks.sum() + of_boundaries.sum()

    def metric_sums(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        batch = self.batch(examples, rngs)
        return np.hstack([sums_by_row(each, batch) for each in self._losses(model, batch.to(model.device))])

    def _losses(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each masked token's loss from its own state, and from its span's neighbours."""
        states = []
        with model.base_model.register_forward_hook(lambda _module, _inputs, output: states.append(output[0])):
            of_masks = self.row_losses(self.logits(model, batch), batch)
        neighbours = states[0].flatten(0, 1)[batch.answers["neighbours"]]
        logits = model.get_output_embeddings()(model.own_head(neighbours, batch.answers["places"]))
        return of_masks, cross_entropy(logits.float(), batch.answers["labels"], reduction="none")
