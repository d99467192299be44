"""ELMo's objective: predict each token from those before it, and again from those after it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.clm import CausalLanguageModel
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.language_model import Rngs, answers_for


class BidirectionalLanguageModel(CausalLanguageModel):
    """Its loss and perplexity are the mean over both directions."""

    options: Section
    head = "AutoModelForPreTraining"

    def check(self, config: Any) -> None:
        if config.model_type != "elmo":
            raise InputError(f"The bilm task is for model: elmo, and this is {config.model_type}.")

    def for_route(self, route: str) -> None:
        return None

    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        """The model gives each row twice over: its forward states, and then its backward ones."""
        inputs = self.inputs(examples)
        width = inputs["input_ids"].shape[1]
        labels = []
        chosen = []
        for example in examples:
            ids = example["input_ids"]
            count = len(ids) - 1
            labels.append(np.concatenate([ids[1:], np.zeros(width - count + 1, dtype=ids.dtype), ids[:-1]]))
            chosen.append(np.append(np.arange(count), width + 1 + np.arange(count)))
        answers = answers_for(labels, chosen, 2 * width)
        return Batch(inputs, answers, len(answers["labels"]))
