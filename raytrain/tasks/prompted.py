"""Classification by a causal language model: the label whose words are likeliest after a prompt.

It needs no training, and may be shown answered examples. Trained, it learns through the same likelihoods.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from raytrain.config.data import ReadOptions
from raytrain.data.records import Column, Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.tasks.classification import Classification, ClassificationOptions
from raytrain.tasks.core.batch import pad
from raytrain.tasks.core.capabilities import FirstReleaseFaults, ModelFiles, OptionsFromData
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.shots import ShotOptions, TakesShots
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.core.templates import Part, Prompter, Template, check_pair_is_used, joined
from raytrain.tasks.core.token_logits import logits_at

_UNKNOWN_IN_LABEL = "have a label whose words have characters that the tokenizer lacks; see options.labels"


def _as_mapping_of_texts(value: Any) -> Any:
    """Make a list of labels a mapping. YAML has read true and false as booleans, which in data are text."""
    if not isinstance(value, list | tuple | dict):
        return value
    pairs = value.items() if isinstance(value, dict) else zip(value, value, strict=True)
    return dict([str(each).lower() if isinstance(each, bool) else str(each) for each in pair] for pair in pairs)


class PromptOptions(ClassificationOptions, ShotOptions):
    """The prompt, and the words that stand for each label."""

    long_texts: Literal["cut"] = "cut"
    template: Template = "{text}\nAnswer:"
    labels: Annotated[dict[str, str], BeforeValidator(_as_mapping_of_texts)] = Field(default_factory=dict)
    """The words for each label, if not the label itself. A model that was not trained here needs them all."""


@dataclasses.dataclass(frozen=True)
class Prompted(Classification, OptionsFromData, ModelFiles, FirstReleaseFaults, TakesShots):
    """Classifies with a language model. A label's logit is the summed log-likelihood of its words after the prompt."""

    Options = PromptOptions
    options: PromptOptions
    head = "AutoModelForCausalLM"
    properties = TaskProperties(
        scoring="the label whose words have the highest summed log-likelihood", outputs_are_labels=True
    )

    def settled_options(self) -> dict[str, Any]:
        return {"labels": self._words}

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        check_pair_is_used(self.options.template, reading.text_pair)
        if "{text_pair}" in self.options.template and not reading.text_pair:
            reading = reading.model_copy(update={"text_pair": "text_pair"})
        return super().columns(reading, labelled)

    def with_labels(self, counts: Mapping[str, int]) -> Self:
        return super().with_labels(dict.fromkeys(self.options.labels, 0) | dict(counts))

    def in_folder(self, folder: Path, config: Any) -> Self:
        if len(self.options.labels) < 2:
            raise InputError("Name the labels that the model chooses from, such as options.labels=[yes,no].")
        task = self.with_outputs(self.with_labels({}).labels)
        task.check(config)
        return task

    def check(self, config: Any) -> None:
        hf.refuse_an_encoder(config)
        super().check(config)

    def head_config(self) -> dict[str, Any]:
        return {}

    def faults_of_the_first_rules(self) -> list[str]:
        return self._prompter.faults_of_the_first_rules()

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        shown = self.shown(self._parts, lambda label: self._words.get(label, label))
        room = self.tokenizer.max_content_length() - max(map(len, self._label_tokens)) + 1
        examples = self._prompter.examples([shown + self._parts(each) for each in records], room)
        encoded = []
        for record, (example, lost) in zip(records, examples, strict=True):
            labels = {} if record.answer is None else {"labels": self.encode_answer(record.answer)}
            warning = _UNKNOWN_IN_LABEL if record.answer in self._unspellable else None
            encoded.append(Encoded(record, [example | labels], len(example["input_ids"]) + lost, lost > 0, warning))
        return encoded

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        outputs = []
        for group in within_budget(model, examples, len(self._starts), max(map(len, self._label_tokens))):
            outputs += super().infer(model, group)
        return outputs

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        """Return a row for each way that a label begins. Labels of one token all share one row."""
        rows = [np.array([*each["input_ids"], *start]) for each in examples for start in self._starts]
        return super().inputs([{"input_ids": row} for row in rows])

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        mask = inputs["attention_mask"]
        rows_in_a_text = len(self._starts)
        tokens, places, which = (each.to(mask.device, non_blocking=True) for each in self._layout)
        texts = torch.arange(len(mask) // rows_in_a_text, device=mask.device)
        rows = texts[:, None] * rows_in_a_text + places[:, 0]
        positions = rows * mask.shape[1] + mask.sum(dim=1)[rows] + places[:, 1]
        logs = logits_at(model, inputs, positions.flatten()).log_softmax(dim=1)
        return (logs[texts[:, None, None] * len(places) + which, tokens.clamp(min=0)] * (tokens >= 0)).sum(dim=2)

    @property
    def _prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.options.template, answered=True, rules=self.data_rules)

    @property
    def _any_prompt(self) -> str:
        return joined(self._prompter.parts(Record("a", "a")))

    def _parts(self, record: Record) -> list[Part]:
        """A label has the same tokens after every prompt, so a text that it follows may not end in spaces."""
        *before, last, after = self._prompter.parts(record)
        if self.data_rules > 1 and after.text in ("", " "):
            last = last._replace(text=last.text.rstrip())
        return [*before, last, after]

    @functools.cached_property
    def _unspellable(self) -> set[str]:
        pairs = zip(self.labels, self._label_tokens, strict=False)
        return {label for label, ids in pairs if self.tokenizer.has_unknowns(np.array(ids))}

    @functools.cached_property
    def _words(self) -> dict[str, str]:
        return {label: self.options.labels.get(label, label) for label in self.labels}

    @functools.cached_property
    def _label_tokens(self) -> list[tuple[int, ...]]:
        prompt = self._any_prompt
        most = self.tokenizer.max_length
        tokens = [tuple(self._prompter.answer(prompt, words, most).tolist()) for words in self._words.values()]
        if len(set(tokens)) < len(tokens) or not all(tokens):
            raise InputError("options.labels: each label needs words of its own.")
        return tokens or [(self.tokenizer.end_id,)]

    @functools.cached_property
    def _layout(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The labels' tokens, the places that predict them (a row and an offset from its end), and each one's place."""
        tokens = pad([np.array(ids) for ids in self._label_tokens], -1)
        rows = torch.tensor([self._starts.index(ids[:-1]) for ids in self._label_tokens])
        # A label's last token is predicted at its row's last position, and the others just before.
        offsets = (torch.arange(tokens.shape[1]) - (tokens >= 0).sum(dim=1, keepdim=True)).clamp(max=-1)
        pairs = torch.stack([rows[:, None].expand_as(tokens), offsets], dim=2).flatten(0, 1)
        places, which = pairs.unique(dim=0, return_inverse=True)
        return tokens, places, which.view_as(tokens)

    @functools.cached_property
    def _starts(self) -> list[tuple[int, ...]]:
        """Each distinct run of tokens that a label has before its last one."""
        return list(dict.fromkeys(ids[:-1] for ids in self._label_tokens))
