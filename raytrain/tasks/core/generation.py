"""What tasks that write text share: a template, references, beam search and their scores."""

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch.nn.functional import cross_entropy

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill
from raytrain.config.section import Section, Strings
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.metrics import text as text_metrics
from raytrain.models import generation_config, hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.distillation import Distillation
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.references import READ_AS_REFERENCES, Lists, references_in, unpacked
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.task import Scores, Task, logits_at, token_loss
from raytrain.tasks.core.templates import Prompter, Template, joined, refuse_a_stray_pair

MAX_NEW_TOKENS = 1024

_CUT_TARGET = "have a target that is cut at options.max_new_tokens, so the model does not learn where it ends"
_LINES_LOST = "have a target with line breaks, which this tokenizer drops, so the model can never write them"
_JSON_LIST = (
    "have a target that is a list in JSON, which is learnt as it is written; "
    "set options.list_targets to text to confirm that, or to references"
)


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
    bleu_tokenizer: Literal["13a", "intl", "zh", "char"] | None = None
    """By default 13a, with each character as a word in scripts that are written without spaces."""
    bleu_lowercase: bool = False
    list_targets: Lists = None
    """What a target is that spells a list of texts."""


class GenerationParameters(Decoding):
    """What a request leaves out is as in the model's options."""

    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)
    seed: int | None = Field(default=None, ge=0, lt=1 << 63)
    details: bool = False


class Generated(NamedTuple):
    text: str
    tokens: int
    ended: bool
    """By the model's choice, and not for want of room."""
    loss: tuple[float, int] = (0.0, 0)
    """The sum over the first reference's tokens, and their number."""


@dataclasses.dataclass(frozen=True)
class Generation(Task):
    """A record's `answer` is its references, and a step trains on one.

    An example has the tokens of them all in `labels`, and where each one stops in `ends`.
    """

    Options: ClassVar[type[Section]] = GenerationOptions
    Parameters = GenerationParameters
    lone_reply_in_list = True
    uses_pooler = learns_from_rows = False
    text_names: ClassVar[tuple[str, ...]]
    answer_names: ClassVar[tuple[str, ...]]
    reply_key: ClassVar[str] = "generated_text"
    continues: ClassVar[bool] = False
    """Whether what it writes follows on from the prompt's last word."""
    writes_prose: ClassVar[bool] = False
    """If not, a target may well be meant as JSON."""

    saved_ends: Sequence[int] = ()
    """The tokens at which plain transformers stops, for a model that was opened from a folder."""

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
    def write(self, model: Any, examples: Sequence[Example]) -> list[Generated]: ...

    def longest_row(self, config: Any) -> int:
        """The most tokens that a row from `generate` can have."""
        return max(getattr(config, "max_position_embeddings", None) or 0, self.tokenizer.max_length)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        refuse_a_stray_pair(self.options.template, reading.text_pair)
        columns = {"text": Column.named("data.text", reading.text, *self.text_names)}
        if "{text_pair}" in self.options.template:
            columns["pair"] = Column.named("data.text_pair", reading.text_pair, "text_pair")
        if labelled:
            columns["answer"] = Column.named("data.target", reading.target or reading.label, *self.answer_names)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        pair = as_text(cells["pair"], "second text", required=False) if "pair" in cells else None
        text = unpacked(cells["text"], "references" if self.writes_prose else "text", self.rules)
        record = Record(as_text(text, required=labelled), pair)
        return self.with_references(record, cells["answer"]) if labelled else record

    def with_references(self, record: Record, cell: Any) -> Record:
        given = self.options.list_targets
        target = unpacked(cell, given or ("references" if self.writes_prose else None), self.rules)
        mended = None if given or target is cell else f"{READ_AS_REFERENCES} (see options.list_targets)"
        return dataclasses.replace(record, answer=references_in(target), mended=mended)

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.options.template, self.continues, self.rules)

    def faults_of_the_first_rules(self) -> list[str]:
        faults = self.prompter.faults_of_the_first_rules()
        if self.saved_ends and self.tokenizer.end_id not in self.saved_ends:
            faults.append(f"In plain transformers it stops only if you pass eos_token_id={self.tokenizer.end_id}.")
        return faults

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        prompts, encoded = [*map(self.prompter.parts, records)], []
        examples = self.prompter.examples(prompts, self.prompt_room, keep_the_end=self.continues)
        for record, parts, (example, lost) in zip(records, prompts, examples, strict=True):
            caution = None
            if record.answer is not None:
                targets = [self.target(joined(parts), text) for text in record.answer]
                example |= {"labels": np.concatenate(targets), "ends": np.cumsum([*map(len, targets)], dtype=np.int32)}
                caution = self._caution(record.answer, targets)
            encoded.append(Encoded(record, [example], len(example["input_ids"]) + lost, lost > 0, caution))
        return encoded

    def _caution(self, references: list[str], targets: list[np.ndarray]) -> str | None:
        unnamed = "rouge1" in self.metrics or not self.options.bleu_tokenizer
        if self.rules == 1 and unnamed and text_metrics.unseen_by_the_first_rules(references, self.metrics):
            return text_metrics.UNSEEN
        if any(target[-1] != self.tokenizer.end_id for target in targets):
            return _CUT_TARGET
        if self.writes_prose:
            return None
        first = references[0]
        if "\n" in first.lstrip() and "\n" not in self.tokenizer.text(targets[0].tolist()):
            return _LINES_LOST
        if not self.options.list_targets and unpacked(first, "references", self.rules) is not first:
            return _JSON_LIST
        return None

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self.batch(examples, [_targets(each)[rng.integers(len(each["ends"]))] for each in examples])

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return logits_at(model, batch.inputs, batch.answers["positions"])

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return token_loss(self, model, batch)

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
            generation_config.revise(folder, self.search(), self.tokenizer, ends, self.longest_row(config))

    def in_folder(self, folder: Path, config: Any) -> Self:
        """An option of the search that is not given is as in the model's generation config, if that is in range."""
        stored, options = generation_config.read(folder), self.options.model_dump(exclude_unset=True)
        own = generation_config.decoding_options(stored, hf.has_decoder(config)) if self.rules > 1 else {}
        for name, value in own.items():
            with contextlib.suppress(ValidationError):
                options.setdefault(name, getattr(Decoding(**{name: value}), name))
        ends = generation_config.listed(stored.get("eos_token_id"))
        return dataclasses.replace(super().in_folder(folder, config), options=self.Options(**options), saved_ends=ends)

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
        sampling = {"do_sample": True, "temperature": asked.temperature, "top_p": asked.top_p, "top_k": asked.top_k}
        return search | (sampling if asked.temperature > 1e-4 else {})

    def ends(self, named: int | Sequence[int] | None) -> list[int]:
        """The tokens that end a text: the one that is trained, and those that a generation config names."""
        return list(dict.fromkeys([self.tokenizer.end_id, *generation_config.listed(named if self.rules > 1 else ())]))

    def generate(
        self, model: Any, inputs: Mapping[str, torch.Tensor], most: int, start: int
    ) -> list[tuple[list[int], bool]]:
        """The tokens that each row has from `start` up to its end, and whether it came to one."""
        ends = self.ends(model.generation_config.eos_token_id)
        settings = self.search() | {"max_new_tokens": most, "eos_token_id": ends, "pad_token_id": self.tokenizer.pad_id}
        # A model's own config may ask for output of another shape. Its stop strings are in `options.stop`.
        rows = model.generate(
            **inputs, **settings, num_return_sequences=1, return_dict_in_generate=False, stop_strings=None
        )
        found = []
        for row in rows[:, start:].tolist():
            length = next((place for place, token in enumerate(row) if token in ends), len(row))
            found.append((row[:length], length < len(row)))
        return found

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        groups = within_budget(model, examples, self.asked.num_beams, self.asked.max_new_tokens)
        return [written for group in groups for written in self._infer(model, group)]

    def _infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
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
        each_token = self.row_losses(self.logits(model, batch), batch)
        losses = each_token.split([*map(len, firsts)])
        return [each._replace(loss=(float(own.sum()), len(own))) for each, own in zip(written, losses, strict=True)]

    def _stopped(self, written: Generated) -> Generated:
        places = [written.text.index(stop) for stop in self.asked.stop if stop and stop in written.text]
        if not places:
            return written
        text = written.text[: min(places)]
        return Generated(text, len(self.tokenizer.encode([text])[0]), ended=True)

    def decode(self, item: Encoded, outputs: Sequence[Generated]) -> dict[str, Any]:
        return {"output": outputs[0].text.strip()} | flag_truncation(item)

    def reply(self, item: Encoded, outputs: Sequence[Generated], parameters: Any) -> Any:
        (written,) = outputs
        if not parameters.details:
            return {self.reply_key: written.text}
        details = {"finish_reason": "eos_token" if written.ended else "length", "generated_tokens": written.tokens}
        return {"generated_text": written.text, "details": details}

    def judge(self, item: Encoded, outputs: Sequence[Generated]) -> Any:
        given, references = outputs[0].text.strip(), item.record.answer
        same = given in map(str.strip, references)
        if self.rules > 1:
            same = text_metrics.composed(given) in (text_metrics.composed(text.strip()) for text in references)
        outcome: dict[str, Any] = {"loss": list(outputs[0].loss), "exact": int(same)}
        if "rouge1" in self.metrics:
            outcome["rouge"] = text_metrics.rouge(given, references, self.rules)
        if "bleu" in self.metrics:
            tokenizer = self.options.bleu_tokenizer or ("13a" if self.rules == 1 else None)
            outcome["bleu"] = text_metrics.bleu_counts(given, references, tokenizer, self.options.bleu_lowercase)
        return outcome

    def score(self, outcomes: Sequence[Any]) -> Scores:
        columns = {name: [outcome[name] for outcome in outcomes] for name in outcomes[0]}
        total, tokens = np.array(columns["loss"], dtype=float).sum(axis=0).tolist()
        found = {"loss": total / tokens, "exact_match": sum(columns["exact"]) / len(outcomes)}
        found |= text_metrics.mean_rouge(columns["rouge"]) if "rouge" in columns else {}
        found |= {"bleu": text_metrics.corpus_bleu(columns["bleu"])} if "bleu" in columns else {}
        return Scores({name: found[name] for name in self.metrics})


class _SequenceDistillation(Distillation):
    """The student learns what the teacher writes (Kim and Rush, 2016), and in a share of its steps a reference."""

    losses = ("cross_entropy",)
    _task: Generation

    def lessons(self, item: Encoded, teacher: Task, question: Encoded, outputs: Sequence[Any]) -> list[np.ndarray]:
        prompt = joined(self._task.prompter.parts(item.record))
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


def _targets(example: Example) -> list[np.ndarray]:
    return np.split(example["labels"], example["ends"][:-1])
