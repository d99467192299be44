"""A causal language model on prompts and their completions. Only the completion counts in the loss."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.metrics import text as text_metrics
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.generation import Generated, Generation
from raytrain.tasks.core.generation_options import GenerationParameters
from raytrain.tasks.core.templates import joined


class Completion(Generation):
    """Continues a prompt. The prompt and its completion share one row of `data.max_length` tokens."""

    head = "AutoModelForCausalLM"
    metrics: ClassVar[tuple[str, ...]] = ("loss", "exact_match", *text_metrics.ROUGE)
    properties = dataclasses.replace(Generation.properties, scoring=text_metrics.ROUGE_SCORING)
    text_names = ("prompt", "text", "instruction", "input")
    answer_names = ("completion", "target", "response", "output", "label")
    continues = True

    def check(self, config: Any) -> None:
        hf.refuse_an_encoder(config)
        if "max_new_tokens" in self.options.model_fields_set and self._answer_room < self.options.max_new_tokens:
            raise InputError("options.max_new_tokens may be at most half of data.max_length, which the prompt shares.")

    @property
    def _answer_room(self) -> int:
        return min(self.decoding.max_new_tokens, self.tokenizer.max_length // 2)

    @property
    def prompt_room(self) -> int:
        return self.tokenizer.max_content_length() - self._answer_room

    def room_after(self, prompt_length: int) -> int:
        """Return the most tokens that may be generated after a prompt."""
        return self._answer_room

    def target(self, prompt: str, text: str) -> np.ndarray:
        ids = self.prompter.answer(prompt, text, self._answer_room)
        return np.append(ids, np.int32(self.tokenizer.end_id))[: self._answer_room]

    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        pairs = [(example["input_ids"], target) for example, target in zip(examples, targets, strict=True)]
        inputs = self.inputs([{"input_ids": np.append(prompt, target[:-1])} for prompt, target in pairs])
        width = inputs["input_ids"].shape[1]
        positions = [
            row * width + len(prompt) - 1 + np.arange(len(target)) for row, (prompt, target) in enumerate(pairs)
        ]
        answers = {"labels": np.concatenate(targets), "positions": np.concatenate(positions)}
        tensors = {name: torch.from_numpy(values).long() for name, values in answers.items()}
        return Batch(inputs, tensors, len(answers["labels"]))

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        rooms = [self.room_after(len(example["input_ids"])) for example in examples]
        counts_the_padding = self.decoding.no_repeat_ngram_size or self.decoding.repetition_penalty != 1
        if len(examples) > 1 and counts_the_padding:
            return [self.generate(model, [each])[0] for each in examples]
        if len(set(rooms)) > 1:
            alike = itertools.groupby(zip(rooms, examples, strict=True), key=lambda pair: pair[0])
            return [each for _, pairs in alike for each in self.generate(model, [example for _, example in pairs])]
        backwards = self.inputs([{"input_ids": example["input_ids"][::-1]} for example in examples])
        inputs = {name: values.flip(1).to(model.device) for name, values in backwards.items()}  # padded on the left
        rows = self.generate_ids(model, inputs, min(rooms), start=inputs["input_ids"].shape[1])
        generated = []
        for example, (ids, ended) in zip(examples, rows, strict=True):
            # Decoded alone, a completion would lose its leading space to some tokenizers.
            prompt = example["input_ids"].tolist()
            text = self.tokenizer.text(prompt + ids)[len(self.tokenizer.text(prompt)) :]
            generated.append(Generated(text, len(ids) + int(ended), ended))
        return generated

    def reply(self, item: Encoded, outputs: Sequence[Generated], parameters: GenerationParameters) -> Any:
        spaced = [each._replace(text=self.spaced_as_asked(item.record, each.text)) for each in outputs]
        return super().reply(item, spaced, parameters)

    def spaced_as_asked(self, record: Record, text: str) -> str:
        """A space at the prompt's end was left for the model to write, and the caller has it already."""
        has_a_space = self.data_rules > 1 and joined(self.prompter.parts(record)).endswith(" ")
        return text.removeprefix(" ") if has_a_space else text
