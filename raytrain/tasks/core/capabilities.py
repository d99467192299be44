"""What only some tasks do. A task opts in by subclassing one or more of these classes in place of `Task`.

Where several callers need a capability, the function below its class gives the answer for any task. Distillation is in
`distillation`, and generating text in `generation`.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard, TypeVar

import numpy as np
import torch

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.records import CorpusEncoding, Encoded, Example, Record
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Task

AnyTask = TypeVar("AnyTask", bound=Task)
Confusion = tuple[str | None, str | None]
"""A gold label and the one that was predicted in its place. None stands for no label."""


# Data


class OptionsFromData(Task):
    """A task with options whose defaults depend on the training data. The run's job file records what was chosen."""

    def traits_in(self, record: Record) -> list[str]:
        """Return a name for each thing that a training record shows about those options. The names are counted."""
        return []

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        """Return this task with its options set from those counts. This happens before any record is encoded."""
        return self

    def settled_options(self) -> dict[str, Any]:
        """Return values for options that follow from the labels, and that `encode` does not need."""
        return {}


def settled_options(task: Task) -> dict[str, Any]:
    return task.settled_options() if isinstance(task, OptionsFromData) else {}


class PacksExamples(Task):
    """A task that trains on other examples than it is evaluated on."""

    @abstractmethod
    def pack(self, examples: list[Example]) -> list[Example]:
        """Regroup or drop training examples. They are those of some consecutive records."""


class AddsRecords(Task):
    """A task that trains on records of its own making too."""

    @abstractmethod
    def added_records(self) -> list[Record]:
        """Return labelled records to follow those of train."""


class MixesSources(Task):
    """A task whose labelled training data may be `data.mix`. A record gives one example, and has its entry's name
    as its `extra`.
    """

    @abstractmethod
    def for_source(self, name: str) -> Self:
        """Return the task that parses the rows of this entry of the mixture."""


class CorpusTask(Task):
    """A language model, which trains on blocks of a corpus's tokens rather than on the examples of records."""

    @abstractmethod
    def corpus_encoding(self) -> CorpusEncoding | None:
        """Return how documents become one run of tokens, or None if an option makes the task read records."""

    @abstractmethod
    def window(self, max_length: int | None = None) -> tuple[int, int]:
        """Return the number of tokens in a block, and the number from the start of one block to that of the next."""

    @property
    @abstractmethod
    def scale(self) -> str:
        """A name for how text is cut into the tokens that are scored. Only scores on one scale can be ranked."""


def trains_on_a_corpus(task: Task) -> TypeGuard[CorpusTask]:
    return isinstance(task, CorpusTask) and task.corpus_encoding() is not None


def scale(task: Task) -> str | None:
    return task.scale if isinstance(task, CorpusTask) else None


class SampleRecord(Task):
    """A task whose records need more than a text and its pair. Serving and export try a model on a sample."""

    @abstractmethod
    def sample(self, reading: ReadOptions) -> Record:
        """Return any valid unlabelled record."""


def sample(task: Task, reading: ReadOptions) -> Record:
    if isinstance(task, SampleRecord):
        return task.sample(reading)
    return Record("a b", "c" if reading.text_pair else None)


class ShowsExample(Task):
    """A task whose examples are so far from its files that `raytrain check` shows one."""

    @abstractmethod
    def shown_example(self, example: Example) -> list[tuple[str, bool]]:
        """Return a training example as stretches of text, each with whether it is learnt."""


class ScoredByReference(Task):
    """A task that compares its model with the one that it started from, whose scores are worked out once and stored."""

    @abstractmethod
    def reference_scores(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        """Return what the starting model makes of each training example. `collate` finds it there as `soft`."""


# The model and its folder


class CustomArchitecture(Task):
    """A task that changes or checks the starting model's config before a model is built from it."""

    @classmethod
    @abstractmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        """Return the config to build `head` from. An encoder-decoder that wraps `config` takes its weights."""


def architecture(kind: type[Task], config: Any, options: Any, tokenizer: Any) -> Any:
    return kind.architecture(config, options, tokenizer) if issubclass(kind, CustomArchitecture) else config


class ModelFiles(Task):
    """A task that reads or writes more in a model's folder than the config, the weights and the tokenizer."""

    @classmethod
    def implied_options(cls, folder: Path) -> dict[str, Any]:
        """Return the defaults for options that come with the model in this folder."""
        return {}

    def save(self, folder: Path, config: Any) -> None:
        """Write what goes beside a trained model's config and weights."""
        self.tokenizer.save(folder)

    def in_folder(self, folder: Path, config: Any) -> Self:
        """Return this task for the trained model in a folder."""
        return _with_the_outputs_of(self, config)


def implied_options(kind: type[Task], folder: Path) -> dict[str, Any]:
    return kind.implied_options(folder) if issubclass(kind, ModelFiles) else {}


def save(task: Task, folder: Path, config: Any) -> None:
    if isinstance(task, ModelFiles):
        task.save(folder, config)
    else:
        task.tokenizer.save(folder)


def in_folder(task: Task, folder: Path, config: Any) -> Task:
    return task.in_folder(folder, config) if isinstance(task, ModelFiles) else _with_the_outputs_of(task, config)


def _with_the_outputs_of(task: AnyTask, config: Any) -> AnyTask:
    if "id2label" not in task.head_config():
        return task
    return task.with_outputs([config.id2label[index] for index in range(config.num_labels)])


class FirstReleaseFaults(Task):
    """A built-in task that the first release got wrong in some way, which it repeats under `data.rules: 1`."""

    @abstractmethod
    def faults_of_the_first_rules(self) -> list[str]:
        """Return a warning for each such fault that affects these options and this model."""


def faults_of_the_first_rules(task: Task) -> list[str]:
    return task.faults_of_the_first_rules() if isinstance(task, FirstReleaseFaults) else []


# Scoring and merging


class SettlesOutcomes(Task):
    """A task whose records are judged against each other, as in ranking."""

    @abstractmethod
    def settle(self, outcomes: list[Any]) -> list[Any]:
        """Turn what `judge` returned for a whole split into the outcomes that `score` takes."""


def settle(task: Task, outcomes: list[Any]) -> list[Any]:
    return task.settle(outcomes) if isinstance(task, SettlesOutcomes) else outcomes


class ReportsConfusions(Task):
    """A task whose result has a confusion matrix."""

    @abstractmethod
    def confusions(self, outcomes: Sequence[Any]) -> list[Confusion]:
        """Return each gold label with the one that was predicted in its place, right or wrong."""


def confusions(task: Task, outcomes: Sequence[Any]) -> list[Confusion]:
    return task.confusions(outcomes) if isinstance(task, ReportsConfusions) else []


class Review(NamedTuple):
    """What a model makes of one record's label. An answer here is a label, a list of labels, or a list of spans."""

    predicted: Any
    is_disputed: bool
    """Whether the prediction differs from the record's own answer."""
    surprises: Sequence[float]
    """The negative log of the probability that the model gives to the record's own answer, or to its weakest part.

    There is one for each kind of mistake that is ranked by itself, such as an entity that is missing.
    """
    confidence: float
    """The probability of the prediction or, if it has several parts, of the surest one that is disputed."""
    claims: Sequence[tuple[str, float, bool]]
    """Each label or entity that a threshold could let through, with its probability and whether the record has it."""


class Auditable(Task):
    """A task whose labels `raytrain audit` can question."""

    @abstractmethod
    def review(self, item: Encoded, outputs: Sequence[Any]) -> Review:
        """Compare the model's outputs with the answer of a labelled record."""


NEVER = 1000.0
"""The surprise of a label that the model does not have."""


class FisherLikelihoods(Task):
    """A task whose Fisher information is taken over the model's own answers, and not at the gold answer."""

    @abstractmethod
    def likelihoods(self, model: Any, batch: Batch) -> list[tuple[float, torch.Tensor]]:
        """Return the probability and the log-likelihood of each possible answer to a batch of one example."""


def likelihoods(task: Task, model: Any, batch: Batch) -> list[tuple[float, torch.Tensor]]:
    if isinstance(task, FisherLikelihoods):
        return task.likelihoods(model, batch)
    return [(1.0, -task.loss(model, batch))]


# Serving


class CustomReplies(Task):
    """A task whose HTTP replies take parameters, or differ from its predictions. Any other is served by `decode`."""

    Parameters: ClassVar[type[Section]] = Section
    """The keys that a request may set under `parameters`."""
    lone_reply_in_list: ClassVar[bool] = False
    """Whether the reply to a single text is a list of one, as Hugging Face's format has it for classifiers."""

    @abstractmethod
    def reply(self, item: Encoded, outputs: Sequence[Any], parameters: Any) -> Any:
        """Return the reply for one record. `parameters` is an instance of `Parameters`."""


def parameters_class(task: Task) -> type[Section]:
    return task.Parameters if isinstance(task, CustomReplies) else Section


def lone_reply_in_list(task: Task) -> bool:
    return isinstance(task, CustomReplies) and task.lone_reply_in_list


def reply(task: Task, item: Encoded, outputs: Sequence[Any], parameters: Any) -> Any:
    return task.reply(item, outputs, parameters) if isinstance(task, CustomReplies) else task.decode(item, outputs)


class OpenAIRoutes(Task):
    """A task whose model can answer OpenAI's `embeddings` or `completions` route."""

    @abstractmethod
    def for_route(self, route: str) -> Task | None:
        """Return the task with which this model answers that route, or None if it cannot."""


def for_route(task: Task, route: str) -> Task | None:
    return task.for_route(route) if isinstance(task, OpenAIRoutes) else None
