"""What tasks that write text share: a template, references, beam search and their scores."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
import transformers
from pydantic import Field
from torch.nn.functional import cross_entropy

from raytrain.config.data import Reading
from raytrain.config.job import Distill
from raytrain.config.section import Section, Strings
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.kernels.cross_entropy import summed_loss
from raytrain.tasks import overlap
from raytrain.tasks.base import Scores, Task, logits_at
from raytrain.tasks.batch import Batch
from raytrain.tasks.distillation import Distillation
from raytrain.tasks.sequence import flag_truncation
from raytrain.tasks.templates import Template, filled, fitted, refuse_a_stray_pair

MAX_NEW_TOKENS = 1024

_CUT_TARGET = "have a target that is cut at options.max_new_tokens, so the model does not learn where it ends"
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ONLY_FOR_BEAMS = ("early_stopping", "length_penalty")


class Decoding(Section):
    """Under the names that transformers gives them."""

    max_new_tokens: int = Field(default=64, ge=1, le=MAX_NEW_TOKENS)
    min_new_tokens: int = Field(default=0, ge=0, le=MAX_NEW_TOKENS)
    num_beams: int = Field(default=1, ge=1, le=16)
    length_penalty: float = Field(default=1, ge=-10, le=10)
    repetition_penalty: float = Field(default=1, ge=0.1, le=10)
    no_repeat_ngram_size: int = Field(default=0, ge=0, le=16)
    stop: Annotated[Strings, Field(max_length=8)] = ()
    """The text ends before the first of these."""


class GenerationOptions(Decoding):
    template: Template = "{text}"
    bleu_tokenizer: Literal["13a", "intl", "zh", "char"] = "13a"
    bleu_lowercase: bool = False


class GenerationParameters(Decoding):
    """What a request leaves out is as in the model's options."""

    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0, lt=1 << 63)
    details: bool = False


class Written(NamedTuple):
    text: str
    tokens: int
    ended: bool
    """By the model's choice, and not for want of room."""
    loss: tuple[float, int] = (0.0, 0)
    """The sum over the first reference's tokens, and their number."""


class Generation(Task):
    """A record's `answer` is its references. An example has them all, and a step trains on one."""

    Options: ClassVar[type[Section]] = GenerationOptions
    Parameters = GenerationParameters
    lone_reply_in_list = True
    uses_pooler = False
    text_names: ClassVar[tuple[str, ...]]
    answer_names: ClassVar[tuple[str, ...]]
    reply_key: ClassVar[str] = "generated_text"
    continues: ClassVar[bool] = False
    """Whether what it writes follows on from the prompt's last word."""

    @property
    @abstractmethod
    def prompt_room(self) -> int: ...

    @abstractmethod
    def target(self, prompt: str, text: str) -> np.ndarray:
        """The tokens to write, with their end."""

    @abstractmethod
    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        """Its answers have the flat `labels`, and the `positions` that predict them."""

    @abstractmethod
    def write(self, model: Any, examples: Sequence[Example]) -> list[Written]: ...

    def columns(self, reading: Reading, labelled: bool) -> dict[str, Column]:
        refuse_a_stray_pair(self.options.template, reading.text_pair)
        columns = {"text": Column.named("data.text", reading.text, *self.text_names)}
        if "{text_pair}" in self.options.template:
            columns["pair"] = Column.named("data.text_pair", reading.text_pair, "text_pair")
        if labelled:
            columns["answer"] = Column.named("data.target", reading.target or reading.label, *self.answer_names)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        pair = as_text(cells["pair"], "second text", required=False) if "pair" in cells else None
        answer = references_in(cells["answer"]) if labelled else None
        return Record(as_text(cells["text"], required=labelled), pair, answer)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        prompts, encoded = [filled(self.options.template, record) for record in records], []
        pieces = fitted(self.tokenizer, prompts, self.prompt_room, self.continues)
        for record, parts, (ids, length) in zip(records, prompts, pieces, strict=True):
            example, targets = self.tokenizer.frame(ids), []
            if record.answer is not None:
                targets = [self.target("".join(text for text, _ in parts), text) for text in record.answer]
                example |= {"labels": np.concatenate(targets), "ends": np.cumsum([*map(len, targets)], dtype=np.int32)}
            specials = self.tokenizer.max_length - self.tokenizer.room()
            caution = _CUT_TARGET if any(target[-1] != self.tokenizer.end_id for target in targets) else None
            encoded.append(Encoded(record, [example], length + specials, length > len(ids), caution))
        return encoded

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self.batch(examples, [_targets(each)[rng.integers(len(each["ends"]))] for each in examples])

    def target_logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, batch.inputs, batch.answers["positions"])

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return summed_loss(model, lambda: self.target_logits(model, batch), batch.answers["labels"])

    def distillation(self, settings: Distill) -> Distillation:
        return _SequenceDistillation(self, settings)

    @property
    def blank_answer(self) -> list[str]:
        return [""]

    def save(self, folder: Path, config: Any) -> None:
        """So that plain transformers searches as the job did."""
        super().save(folder, config)
        if (folder / "generation_config.json").is_file():
            stored = transformers.GenerationConfig.from_pretrained(folder)
            unused = _ONLY_FOR_SAMPLING + _ONLY_FOR_BEAMS * (self.asked.num_beams == 1)
            stored.update(**dict.fromkeys(unused) | self.search())
            stored.save_pretrained(folder)

    def with_parameters(self, parameters: Any) -> Self:
        return dataclasses.replace(self, parameters=parameters)

    def for_route(self, route: str) -> Task | None:
        return self if route == "completions" else None

    @property
    def asked(self) -> GenerationParameters:
        given = self.parameters.model_dump(exclude_unset=True) if self.parameters else {}
        return GenerationParameters(**self.options.model_dump(include=set(Decoding.model_fields)) | given)

    def search(self) -> dict[str, Any]:
        """Arguments of `generate`."""
        asked = self.asked
        left_out = {"stop"} | ({"length_penalty"} if asked.num_beams == 1 else set())
        search = asked.model_dump(include=set(Decoding.model_fields) - left_out) | {"do_sample": False}
        sampling = {"do_sample": True, "temperature": asked.temperature, "top_p": asked.top_p, "top_k": 0}
        return search | (sampling if asked.temperature > 1e-4 else {})

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Written]:
        if (seed := self.asked.seed) is None:
            written = self.write(model, examples)
        else:  # one at a time, so that what is drawn does not depend on the batch
            written = []
            for each in examples:
                with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
                    torch.manual_seed(seed)
                    written += self.write(model, [each])
        written = [self._stopped(each) for each in written]
        if "labels" not in examples[0]:
            return written
        firsts = [_targets(example)[0] for example in examples]
        batch = self.batch(examples, firsts).to(model.device)
        each_token = cross_entropy(self.target_logits(model, batch), batch.answers["labels"], reduction="none")
        losses = each_token.split([*map(len, firsts)])
        return [each._replace(loss=(float(own.sum()), len(own))) for each, own in zip(written, losses, strict=True)]

    def _stopped(self, written: Written) -> Written:
        places = [written.text.index(stop) for stop in self.asked.stop if stop and stop in written.text]
        if not places:
            return written
        text = written.text[: min(places)]
        return Written(text, len(self.tokenizer.ids([text])[0]), ended=True)

    def decode(self, item: Encoded, outputs: Sequence[Written]) -> dict[str, Any]:
        return {"output": outputs[0].text.strip()} | flag_truncation(item)

    def reply(self, item: Encoded, outputs: Sequence[Written], parameters: Any) -> Any:
        (written,) = outputs
        if not parameters.details:
            return {self.reply_key: written.text}
        details = {"finish_reason": "eos_token" if written.ended else "length", "generated_tokens": written.tokens}
        return {"generated_text": written.text, "details": details}

    def judge(self, item: Encoded, outputs: Sequence[Written]) -> Any:
        given, references = outputs[0].text.strip(), item.record.answer
        outcome: dict[str, Any] = {"loss": list(outputs[0].loss), "exact": int(given in map(str.strip, references))}
        if "rouge1" in self.metrics:
            outcome["rouge"] = overlap.rouge(given, references)
        if "bleu" in self.metrics:
            outcome["bleu"] = overlap.bleu_counts(
                given, references, self.options.bleu_tokenizer, self.options.bleu_lowercase
            )
        return outcome

    def score(self, outcomes: Sequence[Any]) -> Scores:
        columns = {name: [outcome[name] for outcome in outcomes] for name in outcomes[0]}
        total, tokens = np.array(columns["loss"], dtype=float).sum(axis=0).tolist()
        found = {"loss": total / tokens, "exact_match": sum(columns["exact"]) / len(outcomes)}
        found |= overlap.mean_rouge(columns["rouge"]) if "rouge" in columns else {}
        found |= {"bleu": overlap.corpus_bleu(columns["bleu"])} if "bleu" in columns else {}
        return Scores({name: found[name] for name in self.metrics})


class _SequenceDistillation(Distillation):
    """The student learns what the teacher writes (Kim and Rush, 2016), and in a share of its steps a reference."""

    losses = ("cross_entropy",)
    _task: Generation

    def lessons(self, item: Encoded, teacher: Task, question: Encoded, outputs: Sequence[Any]) -> list[np.ndarray]:
        prompt = "".join(text for text, _ in filled(self._task.options.template, item.record))
        return [self._task.target(prompt, outputs[0].text.strip())]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        targets = [
            _targets(each)[rng.integers(len(each["ends"]))]
            if rng.random() < self._settings.gold * each["gold"][0]
            else each["soft"]
            for each in examples
        ]
        return self._task.batch(examples, targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self._task.loss(model, batch)


def references_in(cell: Any) -> list[str]:
    """A list is several references."""
    texts = [as_text(each, "target", required=False) for each in (cell if isinstance(cell, list) else [cell])]
    if not (references := [text.rstrip() for text in texts if text.strip()]):
        raise BadRow("the target is empty")
    return references


def up_to_the_end(row: list[int], end: int) -> tuple[list[int], bool]:
    return (row[: row.index(end)], True) if end in row else (row, False)


def _targets(example: Example) -> list[np.ndarray]:
    return np.split(example["labels"], example["ends"][:-1])
