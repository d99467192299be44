"""The interface between a task and everything else."""

import contextlib
import dataclasses
import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch.nn.functional import kl_div

from raytrain.config.data import RULES, ReadOptions
from raytrain.config.job import Distill
from raytrain.config.section import Section
from raytrain.data.io.reading import PlainText
from raytrain.data.records import CorpusEncoding, Encoded, Example, Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.kernels.cross_entropy import summed_loss
from raytrain.storage.location import file_digest
from raytrain.tasks.core.batch import Batch, NoAnswer, pad, unbundle

if TYPE_CHECKING:
    from raytrain.tasks.core.distillation import Distillation

MASKED_LOGIT = -1e4
"""The logit of what cannot be chosen. It is finite, so that a gradient through it is too."""


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    per_label: dict[str, dict[str, float]] = field(default_factory=dict)
    """`precision`, `recall`, `f1` and `support` of each label."""


class Objective(Protocol):
    """What training minimises: a task's own loss, or distillation's."""

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch: ...
    def loss(self, model: Any, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True)
class Task(PlainText, ABC):
    """Records in, examples, a summed loss, predictions and scores out.

    Nothing here may depend on which worker runs it or on how many there are. Randomness comes from the generator that
    `collate` is given, and from torch's, which is seeded before each call to `loss`.
    """

    Options: ClassVar[type[Section]] = Section
    """The keys that the job may set under `options`."""
    Parameters: ClassVar[type[Section]] = Section
    """The keys that an HTTP request may set under `parameters`."""
    lone_reply_in_list: ClassVar[bool] = False
    """Whether the reply to a single text is a list of one, as that format has it for classifiers."""
    head: ClassVar[str]
    """The transformers auto class, such as `AutoModelForSequenceClassification`."""
    metrics: ClassVar[tuple[str, ...]]
    """What `score` reports. The first picks the best model by default."""
    lower_is_better: ClassVar[frozenset[str]] = frozenset({"loss", "generator_loss", "perplexity", "mse", "mae"})
    uses_pooler: ClassVar[bool] = True
    """Whether the loss reaches the pooler that BERT and its kin carry."""
    has_one_answer: ClassVar[bool] = False
    """Whether the head sums a whole row up at one position."""
    generates_to_learn: ClassVar[bool] = False
    """Whether `loss` makes a number of forward passes that depends on the batch, which ZeRO 3 cannot follow."""
    has_one_stream: ClassVar[bool] = True
    """Whether the model has one state for each input token in each layer, which `distill.hidden` needs."""
    learns_from_rows: ClassVar[bool] = True
    """Whether, if it defines `logits`, a student can be drawn to its teacher's."""
    least_micro_batch: ClassVar[int] = 1
    scoring: ClassVar[str | None] = None
    """How the metrics are defined, where more than one definition is in use."""

    tokenizer: Tokenizer
    options: Any
    label_counts: Mapping[str, int] = field(default_factory=dict)
    """Each label with its count in train, in the order of `labels`."""
    output_names: list[str] = field(default_factory=list)
    """What a trained model calls its outputs."""
    parameters: Any = None
    """A request's, where they change more than the wording of the reply."""
    rules: int = RULES
    """1 for a run or a model of the first release, which keeps the encoding, labels and metrics that it began with."""

    def faults_of_the_first_rules(self) -> list[str]:
        """Under rules 1, a warning for each way in which this task, with its options and its model, is wrong."""
        return []

    @classmethod
    def implied_options(cls, folder: Path) -> dict[str, Any]:
        """Defaults that come with the model in this folder."""
        return {}

    def settled_options(self) -> dict[str, Any]:
        """Values, now that the labels are known, for options that were left to the data."""
        return {}

    def is_kin_to(self, other: "type[Task]") -> bool:
        """Whether both are one task, or variants of one."""
        return any(
            isinstance(self, cls) for cls in other.__mro__ if issubclass(cls, Task) and not inspect.isabstract(cls)
        )

    # Files to records, with `default_format`, `columns` and `parse`

    def sample(self, reading: ReadOptions) -> Record:
        """Any unlabelled record, to try a model on."""
        return Record("a b", "c" if reading.text_pair else None)

    def labels_in(self, record: Record) -> list[str]:
        return []

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.label_counts)

    def with_labels(self, counts: Mapping[str, int]) -> Self:
        """This task for data with these labels, which go in natural order: 2 before 10."""

        def natural(label: str) -> tuple[str, str]:
            return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label

        return dataclasses.replace(self, label_counts={label: counts[label] for label in sorted(counts, key=natural)})

    def traits_in(self, record: Record) -> list[str]:
        """Names for what a training record shows about options that were left to the data."""
        return []

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        """This task with those options set, before any record is encoded."""
        return self

    def with_outputs(self, names: Sequence[str]) -> Self:
        """This task for a trained model whose config gives its outputs these names."""
        return dataclasses.replace(self, label_counts=dict.fromkeys(names, 0), output_names=list(names))

    def check(self, config: Any) -> None:
        """Raise `InputError` if the labels, the options or the model's config do not suit the task."""

    # Records to examples

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """At least one example for each record, labelled or not."""

    def pack(self, examples: list[Example]) -> list[Example]:
        """Regroup a run of training examples, for tasks that fill each row."""
        return examples

    @property
    def spelling(self) -> CorpusEncoding | None:
        """Set if the task trains on blocks of a corpus's tokens, rather than on the examples of records."""
        return None

    def window(self, max_length: int | None = None) -> tuple[int, int]:
        """The tokens in such a block, and from the start of one to that of the next."""
        raise NotImplementedError

    def with_terms(self, terms: Sequence[str]) -> Self:
        raise InputError("data.terms is for masked LM and its kin.")

    def signature(self) -> Any:
        """Cached shards are reused only while this stays the same. For code in other files, raise `SHARD_FORMAT`."""
        classes = [cls for cls in type(self).__mro__ if issubclass(cls, Task)]
        code = [file_digest(Path(inspect.getfile(cls))) for cls in classes]
        options = self.options.model_dump(mode="json")
        return [type(self).__qualname__, code, options, self.tokenizer.fingerprint, self.rules]

    # The model

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        """The config to build `head` from. An encoder-decoder that wraps `config` takes its weights as the encoder."""
        return config

    def own_head(self, config: Any) -> torch.nn.Module | None:
        """Layers that transformers does not have. They become `model.own_head`, and are saved with the rest."""
        return None

    def save(self, folder: Path, config: Any) -> None:
        """Write what goes beside a trained model's config and weights."""
        self.tokenizer.save(folder)

    def in_folder(self, folder: Path, config: Any) -> Self:
        """This task for the trained model in a folder."""
        if "id2label" not in self.head_config():
            return self
        return self.with_outputs([config.id2label[index] for index in range(config.num_labels)])

    def head_config(self) -> dict[str, Any]:
        """Changes to the model's config, such as its labels."""
        return {}

    @property
    def outputs(self) -> list[str]:
        """What the head calls each of its outputs. A language model's have no names."""
        return list(self.head_config().get("id2label", {}).values())

    # Learning

    @abstractmethod
    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """A labelled micro-batch."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """The sum, not the mean, over the batch's targets."""

    def likelihoods(self, model: Any, batch: Batch) -> list[tuple[float, torch.Tensor]]:
        """For Fisher information: the chance and log-likelihood of one example's answers. By default, of the gold."""
        return [(1.0, -self.loss(model, batch))]

    # Learning from a teacher, which a task may leave out. A *row* is one place where an answer is given.

    def distillation(self, settings: Distill) -> "Distillation":
        """By default a student's rows are drawn to the teacher's, for which a task defines `logits`."""
        from raytrain.tasks.core.distillation import Distillation

        return Distillation(self, settings)

    @property
    def blank_answer(self) -> Any:
        """Any valid answer, to stand in for a missing one. None if a text is its own answer."""
        return None

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        """The model's float32 outputs for each row of the batch."""
        raise NotImplementedError

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def soft_losses(self, logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """Each row's cross-entropy with the teacher, less the teacher's entropy, scaled to suit any temperature."""
        ours, theirs = ((each / temperature).log_softmax(dim=1) for each in (logits, teacher))
        return kl_div(ours, theirs, reduction="none", log_target=True).sum(dim=1) * temperature**2

    def rows_in(self, example: Example) -> int:
        return 1

    def rows_of(self, item: Encoded, outputs: Sequence[Any]) -> np.ndarray:
        """A record's logits from `infer`, in rows that do not depend on the tokenizer."""
        return np.stack(outputs)

    # Predicting and scoring

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """One tensor for a batch, with a row for each example. It is what an export computes."""
        logits: torch.Tensor = model(**inputs).logits
        return logits

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """What `forward` gives, by way of `logits`, for a task whose predictions are made from those."""
        return self.forward(model, inputs)

    def predicting_forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A user's own `logits` decides predictions too, unless it reads gold answers, as a margin does."""
        if self.has_its_own("logits"):
            with contextlib.suppress(NoAnswer):
                return self.forward_by_logits(model, inputs)
        return self.forward(model, inputs)

    def has_its_own(self, method: str) -> bool:
        """Whether a user's subclass overrides this method, so that no shortcut may go around it."""
        return self.rules != 1 and is_overridden(self, method)

    @property
    def exportable(self) -> bool:
        """Whether `infer` needs nothing of the model but `forward`, on rows that are padded on the right."""
        return type(self).infer is Task.infer and not (self.has_one_answer and self.tokenizer.ends_with_its_summary)

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """The model's output for each example."""
        inputs = Batch(self.inputs(examples)).to(model.device).inputs
        is_export = not isinstance(model, torch.nn.Module)
        found = model(**inputs).logits if is_export else self.predicting_forward(model, inputs)
        rows = found.float().cpu().numpy()
        if "lengths" not in examples[0]:
            return list(rows)
        return np.split(rows, np.cumsum([len(example["lengths"]) for example in examples])[:-1])

    def with_shots(self, records: Sequence[Record]) -> Self:
        """This task with answered examples before each text."""
        raise InputError("Only the prompted task takes shots. Add task=prompted.")

    def with_parameters(self, parameters: Any) -> Self:
        """This task for a request. One whose `encode` or `infer` depends on them keeps them in `parameters`."""
        return self

    def for_route(self, route: str) -> "Task | None":
        """The task with which this model answers OpenAI's `embeddings` or `completions`, if it can."""
        return None

    @abstractmethod
    def decode(self, item: Encoded, outputs: Sequence[Any]) -> dict[str, Any]:
        """A record's prediction, from the outputs for its examples."""

    def reply(self, item: Encoded, outputs: Sequence[Any], parameters: Any) -> Any:
        """The prediction as the Hugging Face inference format words it."""
        return self.decode(item, outputs)

    @abstractmethod
    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        """The little that `score` needs to know about one labelled record, as a JSON value."""

    def settle(self, outcomes: list[Any]) -> list[Any]:
        """Given those of a whole split, for a task whose records are judged against each other."""
        return outcomes

    @abstractmethod
    def score(self, outcomes: Sequence[Any]) -> Scores: ...

    def confusions(self, outcomes: Sequence[Any]) -> list[tuple[str | None, str | None]]:
        """Each gold label with the one given in its place, right or wrong. None stands for no label."""
        return []

    @property
    def scale(self) -> str | None:
        """If scores are per token, a name for how text is cut into them. Only scores on one scale can be ranked."""
        return None

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        """Model inputs, padded on the right unless the head reads the last position. A bundle gives several rows."""
        if "lengths" in examples[0]:
            examples = [part for example in examples for part in unbundle(example)]
        left, rows = (
            self.has_one_answer and self.tokenizer.ends_with_its_summary,
            [each["input_ids"] for each in examples],
        )
        inputs = {"input_ids": pad(rows, self.tokenizer.pad_id, left)}
        inputs["attention_mask"] = pad([np.ones(len(row), dtype=np.int8) for row in rows], 0, left)
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples], 0, left)
        return inputs


def is_overridden(task: Task, method: str) -> bool:
    owner = next(cls for cls in type(task).__mro__ if method in vars(cls))
    return not owner.__module__.startswith("raytrain.")


def token_loss(task: Task, model: Any, batch: Batch) -> torch.Tensor:
    """The summed loss of a task that predicts tokens. The fast way never makes the logits that a user's code needs."""
    if task.has_its_own("logits") or task.has_its_own("row_losses"):
        return task.row_losses(task.logits(model, batch), batch).sum()
    return summed_loss(model, lambda: task.logits(model, batch), batch.answers["labels"])


def logits_at(model: Any, inputs: Mapping[str, torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
    """Logits over the vocabulary at these flat positions only. The others would cost as much as the rest of a step."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: (states[0].flatten(0, 1)[positions][None],)):
        logits: torch.Tensor = model(**inputs, use_cache=False).logits.squeeze(0).float()
    return logits


def label_config(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}
