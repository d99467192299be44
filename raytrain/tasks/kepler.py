"""KEPLER (Wang et al., 2021): an encoder learns TransE on the descriptions of entities, and masked LM beside it."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat

from raytrain.data.records import Example
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.triples import TripleOptions, TripleTask, rngs_for
from raytrain.tasks.mlm import MaskedLanguageModel, MaskingOptions


class KeplerOptions(TripleOptions):
    """Each false entity costs a pass through the encoder, so there are few."""

    margin: PositiveFloat = 4
    norm: Literal[1, 2] = 2
    negatives: int = Field(default=2, ge=1, le=1024)
    mlm_weight: float = Field(default=1, ge=0)
    """The weight of masked LM on each head's description."""


class Kepler(TripleTask):
    """The result is a plain encoder. A head that is not in the graph is read as its own description."""

    Options = KeplerOptions
    options: KeplerOptions
    data_keys = ("dictionary", "descriptions")
    head = "AutoModelForMaskedLM"

    def check(self, config: Any) -> None:
        hf.require_a_mask(self.tokenizer)

    def entity_examples(self, entities: Sequence[int]) -> list[Example]:
        graph = self.knowledge
        texts = [(graph.names_of(each)[0], graph.descriptions.get(graph.entities[each])) for each in entities]
        return self.tokenizer.encode_examples([": ".join(filter(None, parts)) for parts in texts])

    def head_example(self, head: str) -> Example:
        if self.knowledge.entity_called(head) is None:
            return self.tokenizer.encode_examples([head])[0]
        return super().head_example(head)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = super().collate(examples, rng)
        rngs = rngs_for(np.stack([example["triple"] for example in examples]), rng)
        masked = self._mlm.masked(examples, rngs, self._mlm.masker)
        counts = masked.answers["counts"]
        answers = {f"mlm_input.{name}": each for name, each in masked.inputs.items()} | masked.answers
        answers["weights"] = (self.options.mlm_weight / counts.clamp(min=1)).repeat_interleave(counts)
        return Batch(batch.inputs, batch.answers | answers, batch.targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        inputs = {name.partition(".")[2]: each for name, each in batch.answers.items() if name.startswith("mlm_input.")}
        masked = Batch(inputs, batch.answers)
        token_losses = self._mlm.row_losses(self._mlm.logits(model, masked), masked)
        return super().loss(model, batch) + (token_losses * batch.answers["weights"]).sum()

    @functools.cached_property
    def _mlm(self) -> MaskedLanguageModel:
        return MaskedLanguageModel(self.tokenizer, MaskingOptions())
