"""What the tasks that generate text share: prompts from a template, references to train on, and writing."""

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import ValidationError
from torch.nn.functional import cross_entropy

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill
from raytrain.config.section import Section
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.kernels.search import can_search, encoding_once, search
from raytrain.metrics import text as text_metrics
from raytrain.models import generation_config, hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import CustomReplies, FirstReleaseFaults, ModelFiles, OpenAIRoutes
from raytrain.tasks.core.distillation import DistillableTask, Distillation
from raytrain.tasks.core.generation_budget import fuller_batches, within_budget
from raytrain.tasks.core.generation_options import Decoding, GenerationOptions, GenerationParameters
from raytrain.tasks.core.generation_scores import GenerationOutcome, outcome_of, scores_of
from raytrain.tasks.core.references import READ_AS_REFERENCES, references_in, unpacked
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.shots import BETWEEN_SHOTS, TakesShots
from raytrain.tasks.core.task import Scores, Task, TaskProperties
from raytrain.tasks.core.templates import Prompter, check_pair_is_used, joined
from raytrain.tasks.core.token_logits import logits_at, token_loss

_LOSS_TOKENS = 2048
"""The most tokens of references whose logits are held at once."""

_CUT_TARGET = "have a target that is cut at options.max_new_tokens, so the model does not learn where it ends"
_LINES_LOST = "have a target with line breaks, which this tokenizer drops, so the model can never write them"
_JSON_LIST = (
    "have a target that is a list in JSON, which is learnt as it is written; "
    "set options.list_targets to text to confirm that, or to references"
)


class Generated(NamedTuple):
    """The output for one example."""

    text: str
    tokens: int
    ended: bool
    """Whether the model chose to end the text, and did not run out of room."""
    loss: tuple[float, int] = (0.0, 0)
    """The summed loss over the first reference's tokens, and their number."""


@dataclasses.dataclass(frozen=True)
class Generation(CustomReplies, OpenAIRoutes, ModelFiles, FirstReleaseFaults, DistillableTask, TakesShots):
    """A task that generates text. A record's `answer` is its references, and a step trains on one of them.

    An example has the tokens of them all in `labels`, and where each one stops in `ends`.
    """

    Options: ClassVar[type[Section]] = GenerationOptions
    options: GenerationOptions
    Parameters: ClassVar[type[Section]] = GenerationParameters
    lone_reply_in_list = True
    properties = TaskProperties(uses_pooler=False)
    text_names: ClassVar[tuple[str, ...]]
    answer_names: ClassVar[tuple[str, ...]]
    reply_key: ClassVar[str] = "generated_text"
    continues: ClassVar[bool] = False
    """Whether the generated text follows on from the prompt's last word."""
    writes_prose: ClassVar[bool] = False
    """Whether targets are prose. If they are not, one may well be meant as JSON."""

    parameters: GenerationParameters | None = None
    """Those of the HTTP request that is being answered."""
    saved_ends: Sequence[int] = ()
    """The tokens at which plain transformers stops, for a model that was opened from a folder."""

    @property
    @abstractmethod
    def prompt_room(self) -> int:
        """The most tokens that a prompt may have."""

    @abstractmethod
    def target(self, prompt: str, text: str) -> np.ndarray:
        """Return the tokens with which the model is to answer a prompt, with their end token."""

    @abstractmethod
    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        """Make a batch whose answers have the flat `labels`, and the `positions` that predict them."""

    @abstractmethod
    def generate(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        """Generate a text for each example."""

    def longest_row(self, config: Any) -> int:
        """Return the most tokens that a row from transformers' `generate` can have."""
        return max(getattr(config, "max_position_embeddings", None) or 0, self.tokenizer.max_length)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        check_pair_is_used(self.options.template, reading.text_pair)
        columns = {"text": Column.named("data.text", reading.text, *self.text_names)}
        if "{text_pair}" in self.options.template:
            columns["pair"] = Column.named("data.text_pair", reading.text_pair, "text_pair")
        if labelled:
            columns["answer"] = Column.named("data.target", reading.target or reading.label, *self.answer_names)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        pair = as_text(cells["pair"], "second text", required=False) if "pair" in cells else None
        text = unpacked(cells["text"], "references" if self.writes_prose else "text", self.data_rules)
        record = Record(as_text(text, required=labelled), pair)
        return self.with_references(record, cells["answer"]) if labelled else record

    def with_references(self, record: Record, cell: Any) -> Record:
        """Return the record with the references in this cell as its answer."""
        given = self.options.list_targets
        target = unpacked(cell, given or ("references" if self.writes_prose else None), self.data_rules)
        mended = None if given or target is cell else f"{READ_AS_REFERENCES} (see options.list_targets)"
        return dataclasses.replace(record, answer=references_in(target), mended=mended)

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.options.template, self.continues, self.data_rules)

    def faults_of_the_first_rules(self) -> list[str]:
        faults = self.prompter.faults_of_the_first_rules()
        if self.saved_ends and self.tokenizer.end_id not in self.saved_ends:
            faults.append(f"In plain transformers it stops only if you pass eos_token_id={self.tokenizer.end_id}.")
        return faults

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        shown = self.shown(self.prompter.parts)
        prompts = [shown + self.prompter.parts(record) for record in records]
        encoded = []
        examples = self.prompter.examples(prompts, self.prompt_room, keep_the_end=self.continues)
        for record, parts, (example, lost) in zip(records, prompts, examples, strict=True):
            warning = None
            if record.answer is not None:
                targets = [self.target(joined(parts), text) for text in record.answer]
                example |= {"labels": np.concatenate(targets), "ends": np.cumsum([*map(len, targets)], dtype=np.int32)}
                warning = self._warning(record.answer, targets)
            encoded.append(Encoded(record, [example], len(example["input_ids"]) + lost, lost > 0, warning))
        return encoded

    def _warning(self, references: list[str], targets: list[np.ndarray]) -> str | None:
        unnamed = "rouge1" in self.metrics or not self.options.bleu_tokenizer
        if self.data_rules == 1 and unnamed and text_metrics.unseen_by_the_first_rules(references, self.metrics):
            return text_metrics.UNSEEN
        if any(target[-1] != self.tokenizer.end_id for target in targets):
            return _CUT_TARGET
        if self.writes_prose:
            return None
        first = references[0]
        if "\n" in first.lstrip() and "\n" not in self.tokenizer.text(targets[0].tolist()):
            return _LINES_LOST
        if not self.options.list_targets and unpacked(first, "references", self.data_rules) is not first:
            return _JSON_LIST
        return None

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self.batch(examples, [_random_target(example, rng) for example in examples])

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, batch.inputs, batch.answers["positions"])

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        smoothing = getattr(self.options, "label_smoothing", 0)
        if not smoothing:
            return token_loss(self, model, batch)
        logits = self.logits(model, batch)
        uniform = -logits.log_softmax(dim=1).mean(dim=1)
        return ((1 - smoothing) * self.row_losses(logits, batch) + smoothing * uniform).sum()

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none")

    def distillation(self, settings: Distill) -> Distillation:
        return _SequenceDistillation(self, settings)

    @property
    def blank_answer(self) -> list[str]:
        return [""]

    def save(self, folder: Path, config: Any) -> None:
        super().save(folder, config)
        if (folder / generation_config.FILE).is_file():
            ends = self.ends(generation_config.read(folder).get("eos_token_id"))
            generation_config.revise(folder, self.generate_kwargs(), self.tokenizer, ends, self.longest_row(config))

    def in_folder(self, folder: Path, config: Any) -> Self:
        """Take each decoding option that is not given from the model's generation config, if in range."""
        stored = generation_config.read(folder)
        options = self.options.model_dump(exclude_unset=True)
        own = generation_config.decoding_options(stored, hf.has_decoder(config)) if self.data_rules > 1 else {}
        for name, value in own.items():
            with contextlib.suppress(ValidationError):
                options.setdefault(name, getattr(Decoding(**{name: value}), name))
        ends = generation_config.listed(stored.get("eos_token_id"))
        task = super().in_folder(folder, config)
        return dataclasses.replace(task, options=type(self.options)(**options), saved_ends=ends)

    def with_parameters(self, parameters: Any) -> Self:
        """Return this task for an HTTP request with these parameters."""
        return dataclasses.replace(self, parameters=parameters)

    def for_route(self, route: str) -> Task | None:
        return self if route == "completions" else None

    @property
    def decoding(self) -> GenerationParameters:
        """The model's options for decoding, with those of the request in their place."""
        given = self.parameters.model_dump(exclude_unset=True) if self.parameters else {}
        kind = self.Parameters if issubclass(self.Parameters, GenerationParameters) else GenerationParameters
        return kind(**self.options.model_dump(include=set(Decoding.model_fields)) | given)

    def generate_kwargs(self) -> dict[str, Any]:
        """Return the arguments for transformers' `generate`."""
        return self.decoding.generate_kwargs()

    def ends(self, named: int | Sequence[int] | None) -> list[int]:
        """Return the tokens that end a text: the one that is trained, and those that a generation config names."""
        return list(
            dict.fromkeys([self.tokenizer.end_id, *generation_config.listed(named if self.data_rules > 1 else ())])
        )

    def generate_ids(
        self, model: Any, inputs: Mapping[str, torch.Tensor], most: int, start: int
    ) -> list[tuple[list[int], bool]]:
        """Return the tokens that each row has from `start` up to its end, and whether it came to one."""
        ends = self.ends(model.generation_config.eos_token_id)
        settings = self.generate_kwargs()
        settings |= {"max_new_tokens": most, "eos_token_id": ends, "pad_token_id": self.tokenizer.pad_id}
        if can_search(model, inputs, settings):
            settings["custom_generate"] = search
        # A model's own config may ask for output of another shape. Its stop strings are in `options.stop`.
        rows = model.generate(
            **inputs, **settings, num_return_sequences=1, return_dict_in_generate=False, stop_strings=None
        )
        found = []
        for row in rows[:, start:].tolist():
            length = next((place for place, token in enumerate(row) if token in ends), len(row))
            found.append((row[:length], length < len(row)))
        return found

    def batches(self, model: Any, examples: Sequence[Example], least: int) -> list[list[int]]:
        """Return the places of the examples to `infer` together, at `least` so many at a time."""
        return fuller_batches(model, examples, least, self.decoding.num_beams, self.decoding.max_new_tokens)

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        groups = within_budget(model, examples, self.decoding.num_beams, self.decoding.max_new_tokens)
        return [generated for group in groups for generated in self._infer(model, group)]

    def _infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        if "labels" not in examples[0]:
            return self._write(model, examples)
        has_only_tokens = self.inputs(examples[:1]).keys() == {"input_ids", "attention_mask"}
        with encoding_once(model) if has_only_tokens else contextlib.nullcontext():
            generated = self._write(model, examples)
            rows = max(_LOSS_TOKENS // max(len(_targets(example)[0]) for example in examples), 1)
            parts = (examples[start : start + rows] for start in range(0, len(examples), rows))
            losses = [loss for part in parts for loss in self._losses(model, part)]
        return [each._replace(loss=loss) for each, loss in zip(generated, losses, strict=True)]

    def _write(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        seed = self.decoding.seed
        if seed is None:
            generated = self.generate(model, examples)
        else:  # one at a time, so that what is drawn does not depend on the batch
            generated = []
            for each in examples:
                with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
                    torch.manual_seed(seed)
                    generated += self.generate(model, [each])
        return [self._stopped(each) for each in generated]

    def _losses(self, model: Any, examples: Sequence[Example]) -> list[tuple[float, int]]:
        firsts = [_targets(example)[0] for example in examples]
        batch = self.batch(examples, firsts).to(model.device)
        each_token = self.row_losses(self.logits(model, batch), batch)
        return [(float(own.sum()), len(own)) for own in each_token.split([*map(len, firsts)])]

    @property
    def stop_strings(self) -> list[str]:
        stops = [stop for stop in self.decoding.stop if stop]
        shots = getattr(self.options, "shots", ())
        if shots and not any(BETWEEN_SHOTS in shot.answer for shot in shots):  # or it would make up the next example
            stops.append(BETWEEN_SHOTS)
        return stops

    def _stopped(self, generated: Generated) -> Generated:
        """Cut the text before its first stop string."""
        places = [generated.text.index(stop) for stop in self.stop_strings if stop in generated.text]
        if not places:
            return generated
        text = generated.text[: min(places)]
        return Generated(text, len(self.tokenizer.encode([text])[0]), ended=True)

    def decode(self, item: Encoded, outputs: Sequence[Generated]) -> dict[str, Any]:
        return {"output": outputs[0].text.strip()} | flag_truncation(item)

    def reply(self, item: Encoded, outputs: Sequence[Generated], parameters: GenerationParameters) -> Any:
        (generated,) = outputs
        if not parameters.details:
            return {self.reply_key: generated.text}
        details = {"finish_reason": "eos_token" if generated.ended else "length", "generated_tokens": generated.tokens}
        return {"generated_text": generated.text, "details": details}

    def judge(self, item: Encoded, outputs: Sequence[Generated]) -> Any:
        text, loss = outputs[0].text, outputs[0].loss
        return outcome_of(text, item.record.answer, loss, self.metrics, self.options, self.data_rules)

    def score(self, outcomes: Sequence[GenerationOutcome]) -> Scores:
        return scores_of(outcomes, self.metrics)


class _SequenceDistillation(Distillation):
    """The student learns the teacher's text (Kim and Rush, 2016), and in a share of its steps a reference."""

    losses = ("cross_entropy",)
    supports_hidden = False
    _task: Generation

    def soft_targets(
        self, item: Encoded, teacher: Task, teacher_item: Encoded, outputs: Sequence[Any]
    ) -> list[np.ndarray]:
        prompt = joined(self._task.prompter.parts(item.record))
        return [self._task.target(prompt, outputs[0].text.strip())]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        targets = []
        for example in examples:
            if rng.random() < self._settings.gold * example["gold"][0]:
                targets.append(_random_target(example, rng))
            else:
                targets.append(example["soft"])
        return self._task.batch(examples, targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self._task.loss(model, batch)


def _targets(example: Example) -> list[np.ndarray]:
    return np.split(example["labels"], example["ends"][:-1])


def _random_target(example: Example, rng: np.random.Generator) -> np.ndarray:
    return _targets(example)[rng.integers(len(example["ends"]))]
