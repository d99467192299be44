"""Causal language modelling: predict each token from those before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrain.config.section import Section
from raytrain.data.records import CorpusEncoding, Example
from raytrain.models import hf
from raytrain.tasks.completion import Completion
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import OpenAIRoutes
from raytrain.tasks.core.generation_options import GenerationOptions
from raytrain.tasks.core.language_model import LanguageModel, Rngs, answers_for
from raytrain.tasks.core.task import Task
from raytrain.tasks.core.token_logits import logits_at


class CausalLanguageModel(LanguageModel, OpenAIRoutes):
    """Scores a text by its perplexity. When it is served, it can also continue one, as `completion` does."""

    options: Section
    head = "AutoModelForCausalLM"

    def check(self, config: Any) -> None:
        hf.refuse_an_encoder(config)

    def for_route(self, route: str) -> Task | None:
        return Completion(self.tokenizer, GenerationOptions(), data_rules=self.data_rules).for_route(route)

    def corpus_encoding(self) -> CorpusEncoding:
        return self.tokenizer.spelling(framed=True)

    def window(self, max_length: int | None = None) -> tuple[int, int]:
        """Each block starts with the last token of the one before, so that only the very first is never a target."""
        size = max_length or self.tokenizer.max_length
        return size, size - 1

    def document(self, tokens: np.ndarray) -> np.ndarray:
        ids = self.tokenizer.add_special_tokens(tokens)["input_ids"]
        return ids if ids[-1] == self.tokenizer.end_id else np.append(ids, np.int32(self.tokenizer.end_id))

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        inputs = self.inputs(examples)
        following = [example["input_ids"][1:] for example in examples]
        answers = answers_for(following, [np.arange(len(ids)) for ids in following], inputs["input_ids"].shape[1])
        return Batch(inputs, answers, len(answers["labels"]))

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, batch.inputs, batch.answers["positions"])

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """AWD-LSTM adds a penalty on its states, which its base model gives while it trains."""
        if not (model.training and hasattr(model.config, "activation_penalty")):
            return super().loss(model, batch)
        penalties = []
        with model.base_model.register_forward_hook(lambda _module, _inputs, output: penalties.append(output.penalty)):
            return super().loss(model, batch) + penalties[0]
