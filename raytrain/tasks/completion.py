"""A causal language model on prompts and their completions. Only the completion counts in the loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks import overlap, pretrained
from raytrain.tasks.batch import Batch
from raytrain.tasks.generation import Generation, Written, up_to_the_end


class Completion(Generation):
    head = "AutoModelForCausalLM"
    metrics = ("loss", "exact_match", *overlap.ROUGE)
    scoring = overlap.ROUGE_SCORING
    text_names = ("prompt", "text", "instruction", "input")
    answer_names = ("completion", "target", "response", "output", "label")
    continues = True

    def check(self, config: Any) -> None:
        pretrained.refuse_an_encoder(config)
        if "max_new_tokens" in self.options.model_fields_set and self._answer_room < self.options.max_new_tokens:
            raise InputError("options.max_new_tokens may be at most half of data.max_length, which the prompt shares.")

    @property
    def _answer_room(self) -> int:
        return min(self.asked.max_new_tokens, self.tokenizer.max_length // 2)

    @property
    def prompt_room(self) -> int:
        return self.tokenizer.room() - self._answer_room

    def target(self, prompt: str, text: str) -> np.ndarray:
        (ids,) = self.tokenizer.ids([spaced(prompt, text)])
        return np.append(ids, np.int32(self.tokenizer.end_id))[: self._answer_room]

    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        pairs = [(example["input_ids"], target) for example, target in zip(examples, targets, strict=True)]
        inputs = self.inputs([{"input_ids": np.append(prompt, target[:-1])} for prompt, target in pairs])
        width = inputs["input_ids"].shape[1]
        positions = [row * width + len(a) - 1 + np.arange(len(b)) for row, (a, b) in enumerate(pairs)]
        answers = {"labels": np.concatenate(targets), "positions": np.concatenate(positions)}
        return Batch(inputs, {k: torch.from_numpy(v).long() for k, v in answers.items()}, len(answers["labels"]))

    def write(self, model: Any, examples: Sequence[Example]) -> list[Written]:
        tokenizer, search = self.tokenizer, self.search() | {"max_new_tokens": self._answer_room}
        if len(examples) > 1 and (self.asked.no_repeat_ngram_size or self.asked.repetition_penalty != 1):
            return [self.write(model, [each])[0] for each in examples]  # these would count the padding as written
        backwards = self.inputs([{"input_ids": example["input_ids"][::-1]} for example in examples])
        inputs = {name: values.flip(1).to(model.device) for name, values in backwards.items()}  # padded on the left
        rows = model.generate(**inputs, **search, eos_token_id=tokenizer.end_id, pad_token_id=tokenizer.pad_id)
        written = []
        for example, row in zip(examples, rows[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            (ids, ended), prompt = up_to_the_end(row, tokenizer.end_id), example["input_ids"].tolist()
            # Decoded alone, a completion would lose its leading space to some tokenizers.
            written.append(
                Written(tokenizer.text(prompt + ids)[len(tokenizer.text(prompt)) :], len(ids) + ended, ended)
            )
        return written


def spaced(prompt: str, text: str) -> str:
    """The text as it follows the prompt: after a space, unless either brings its own."""
    return text if prompt[-1:].isspace() or text[:1].isspace() or not text else f" {text}"
