"""`Task`, the interface between one kind of problem and the rest of raytrain.

This is what every task has. What only some tasks do is in `capabilities` and `distillation`.
"""

import dataclasses
import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch

from raytrain.config.data import RULES
from raytrain.config.section import Section
from raytrain.data.io.reading import PlainText
from raytrain.data.records import Encoded, Example, Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.storage.location import file_digest
from raytrain.tasks.core import overrides
from raytrain.tasks.core.batch import Batch, pad, unbundle

MASKED_LOGIT = -1e4
"""The logit of what cannot be chosen. It is finite, so that a gradient through it is too."""


@dataclass(frozen=True)
class Scores:
    """The metrics of a model on one split."""

    metrics: dict[str, float]
    per_label: dict[str, dict[str, float]] = field(default_factory=dict)
    """The `precision`, `recall`, `f1` and `support` of each label."""


class Objective(Protocol):
    """What training minimises: a task's own loss, or distillation's."""

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch: ...
    def loss(self, model: Any, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True, kw_only=True)
class TaskProperties:
    """Fixed facts that a task declares about itself. The defaults suit most tasks."""

    scoring: str | None = None
    """How the metrics are defined, where more than one definition is in use."""
    uses_pooler: bool = True
    """Whether the loss reaches the pooler that models such as BERT have."""
    summarizes_sequence: bool = False
    """Whether the head reads one position for the whole sequence. For XLNet that is the last, so padding goes left."""
    generates_in_training: bool = False
    """Whether `loss` makes a number of forward passes that depends on the batch, which ZeRO 3 cannot follow."""
    one_state_per_token: bool = True
    """Whether the model has one state for each input token in each layer, which `distill.hidden` needs."""
    outputs_are_labels: bool = False
    """Whether there is an output for each label, although `head_config` names none."""
    min_micro_batch: int = 1
    """The fewest examples that a micro-batch may have."""
    exportable: bool = True
    """False if the task needs more than one model's `forward` to predict."""
    default_max_length: int = 512
    """The value of `data.max_length` for a job that sets none, if its model reads as many."""
    reads_conversations: bool = False
    """Whether the tokenizer's chat template decides the examples."""
    why_no_student: str | None = None
    """If the task has `logits` and yet cannot learn from a teacher, the error that says so."""


@dataclass(frozen=True)
class Task(PlainText, ABC):
    """A task turns rows into records, records into examples, examples into a loss, and outputs into predictions.

    Nothing here may depend on which worker runs it or on how many there are. Randomness comes from the generator that
    `collate` is given, and from torch's, which is seeded before each call to `loss`.

    `default_format`, `columns` and `parse` come from `PlainText`, and by default read one column of text.
    """

    Options: ClassVar[type[Section]] = Section
    """The keys that the job may set under `options`."""
    head: ClassVar[str]
    """The transformers auto class, such as `AutoModelForSequenceClassification`."""
    metrics: ClassVar[tuple[str, ...]]
    """The names that `score` reports. By default the first picks the best model."""
    lower_is_better: ClassVar[frozenset[str]] = frozenset({"loss", "generator_loss", "perplexity", "mse", "mae"})
    properties: ClassVar[TaskProperties] = TaskProperties()

    tokenizer: Tokenizer
    options: Any
    """An instance of `Options`. A subclass repeats this annotation with its own class."""
    label_counts: Mapping[str, int] = field(default_factory=dict)
    """Each label with its count in train, in the order of `labels`."""
    output_names: list[str] = field(default_factory=list)
    """What a trained model calls its outputs. It is empty during training."""
    data_rules: int = field(default=RULES, kw_only=True)
    """1 for a run or a model of the first release, which keeps the encoding, labels and metrics that it began with."""

    # Labels

    def labels_in(self, record: Record) -> list[str]:
        """Return the labels in a labelled record's answer."""
        return []

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.label_counts)

    def with_labels(self, counts: Mapping[str, int]) -> Self:
        """Return this task for data with these labels, which go in natural order: 2 before 10."""

        def natural(label: str) -> tuple[str, str]:
            return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label

        return dataclasses.replace(self, label_counts={label: counts[label] for label in sorted(counts, key=natural)})

    def with_outputs(self, names: Sequence[str]) -> Self:
        """Return this task for a trained model whose config gives its outputs these names."""
        return dataclasses.replace(self, label_counts=dict.fromkeys(names, 0), output_names=list(names))

    def check(self, config: Any) -> None:
        """Raise `InputError` if the labels, the options or the model's config do not suit the task."""

    # Examples

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """Tokenize the records, labelled or not. Each gives at least one example."""

    def signature(self) -> Any:
        """Return what decides the examples. Cached shards are reused only while it stays the same.

        It covers the files of the task's classes. After a change to code in other files, raise `SHARD_FORMAT`.
        """
        classes = [cls for cls in type(self).__mro__ if issubclass(cls, Task)]
        code = [file_digest(Path(inspect.getfile(cls))) for cls in classes]
        options = self.options.model_dump(mode="json")
        return [type(self).__qualname__, code, options, self.tokenizer.fingerprint, self.data_rules]

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        """Pad examples into the model's inputs. A bundle gives several rows."""
        if "lengths" in examples[0]:
            examples = [part for example in examples for part in unbundle(example)]
        left = _pads_on_the_left(self)
        rows = [example["input_ids"] for example in examples]
        inputs = {"input_ids": pad(rows, self.tokenizer.pad_id, left)}
        inputs["attention_mask"] = pad([np.ones(len(row), dtype=np.int8) for row in rows], 0, left)
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples], 0, left)
        return inputs

    # The model

    def head_config(self) -> dict[str, Any]:
        """Return changes to the model's config, such as its labels."""
        return {}

    def own_head(self, config: Any) -> torch.nn.Module | None:
        """Return layers that transformers does not have. They become `model.own_head`, and are saved with the rest."""
        return None

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Run the model, and return one tensor with a row for each row of the inputs. An export computes this."""
        logits: torch.Tensor = model(**inputs).logits
        return logits

    # Training

    @abstractmethod
    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Make a micro-batch of labelled examples."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return the sum, not the mean, of the losses of the batch's targets."""

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return float32 logits with a *row* for each place where an answer is given, such as a text or a word.

        This and `row_losses` are optional. They split `loss` in two, so that a subclass or a teacher can change half.
        """
        raise NotImplementedError

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the loss of each row of `logits`."""
        raise NotImplementedError

    # Predicting and scoring

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """Return the model's output for each example. By default that is its row of `forward`, as a NumPy array."""
        inputs = Batch(self.inputs(examples)).to(model.device).inputs
        if isinstance(model, torch.nn.Module):
            logits = prediction_forward(self, model, inputs)
        else:  # an export, which has `forward` built in
            logits = model(**inputs).logits
        rows = logits.float().cpu().numpy()
        if "lengths" not in examples[0]:
            return list(rows)
        return np.split(rows, np.cumsum([len(example["lengths"]) for example in examples])[:-1])

    @abstractmethod
    def decode(self, item: Encoded, outputs: Sequence[Any]) -> dict[str, Any]:
        """Return a record's prediction, given the outputs for its examples."""

    @abstractmethod
    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        """Return a labelled record's *outcome*: the little that `score` needs to know of it, as a JSON value."""

    @abstractmethod
    def score(self, outcomes: Sequence[Any]) -> Scores:
        """Compute the metrics from outcomes, which may have been stored as JSON and read again."""


def prediction_forward(task: Task, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return what predictions and exports are made from: `forward`, unless a user's `logits` takes its place."""
    logits = overrides.forward_by_user_logits(task, model, inputs)
    return task.forward(model, inputs) if logits is None else logits


def is_exportable(task: Task) -> bool:
    """Return whether `infer` needs nothing of the model but `forward`, on rows that are padded on the right."""
    keeps_infer = overrides.inherits(task, "infer", Task)
    return task.properties.exportable and keeps_infer and not _pads_on_the_left(task)


def is_variant_of(task: Task, other: type[Task]) -> bool:
    """Return whether both are one task, or are derived from one task that can be run."""
    return any(isinstance(task, cls) for cls in other.__mro__ if issubclass(cls, Task) and not inspect.isabstract(cls))


def outputs_of(task: Task) -> list[str]:
    """Return what the task's head calls each of its outputs. Those of a language model have no names."""
    if task.properties.outputs_are_labels:
        return list(task.labels)
    return list(task.head_config().get("id2label", {}).values())


def label_config(labels: Sequence[str]) -> dict[str, Any]:
    """Return the keys of a transformers config that give a head these labels."""
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def _pads_on_the_left(task: Task) -> bool:
    return task.properties.summarizes_sequence and task.tokenizer.puts_cls_last
