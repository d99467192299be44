"""Named entities in several domains or languages, with one encoder.

A domain's head is its own run of rows in the one output layer, with its own O and its own types. So the model is an
ordinary token classifier, whose outputs are called `law/O`, `law/B-court` and so on. With adapters there is one set of
tags, and the domains differ in layers of the task's own.
"""

import dataclasses
import functools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.metrics.classification import Counts
from raytrain.models.adapter_heads import AdapterHeads
from raytrain.models.head_rows import output_layer
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import SampleRecord
from raytrain.tasks.core.entities import SpanOutcome
from raytrain.tasks.core.task import MASKED_LOGIT, Scores
from raytrain.tasks.ner import EntityOptions, EntityRecognition

_WITHOUT_ADAPTERS = 0.15
"""The share of examples that are trained without their domain, so that the shared head can serve an unknown one."""


class DomainOptions(EntityOptions):
    """The options of `ner`, and whether the domains share a head."""

    heads: Literal["domain", "pooled", "adapters", "mixture"] = "domain"
    """`domain` gives each domain a head, and `pooled` has one for all. The others add layers below that one."""
    domains: tuple[str, ...] = ()
    """The domains that have adapters. By default they are those in train, and so are the `languages`."""
    languages: tuple[str, ...] = ()


class _Head(NamedTuple):
    """One domain's head: a plain task for its own types, and the outputs that are its own."""

    task: EntityRecognition
    outputs: slice


class DomainEntityRecognition(EntityRecognition, SampleRecord):
    """Tags entities with the head of the text's domain. A record's `pair` is its domain, or `domain/language`.

    An outcome is that of `ner`, with the domain added at its end.
    """

    Options = DomainOptions
    options: DomainOptions
    metrics = ("mean_f1", *EntityRecognition.metrics)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        if self._has_adapters:
            domain = Column.named("data.domain", reading.domain, "domain", "folder", required=False)
            language = Column("data.domain", ("language", "lang"), required=False)
            return super().columns(reading, labelled) | {"domain": domain, "language": language}
        needed = labelled or not self._pooled
        domain = Column.named("data.domain", reading.domain, "domain", "language", "folder", required=needed)
        return super().columns(reading, labelled) | {"domain": domain}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        language = as_text(cells.get("language"), "language", required=False).strip().casefold()
        domain = as_text(cells.get("domain"), "domain", required=(labelled and not language) or not self._pooled)
        domain = domain.strip().casefold().replace("/", "-")
        if self.output_names and not self._pooled and domain not in self._heads:
            raise BadRow(f"the domain is none of this model's: {', '.join(self._heads)}")
        return dataclasses.replace(super().parse(cells, labelled), pair=f"{domain}/{language}" if language else domain)

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b", next(iter(self._heads), ""))

    def traits_in(self, record: Record) -> list[str]:
        return [*super().traits_in(record), *([f"from {record.pair}"] if self._has_adapters else [])]

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        task = super().with_traits(counts)
        seen = [trait.removeprefix("from ").partition("/") for trait in counts if trait.startswith("from ")]
        if not seen:
            return task
        domains, _, languages = (tuple(sorted(set(each) - {""})) for each in zip(*seen, strict=True))
        found = {"domains": task.options.domains or domains, "languages": task.options.languages or languages}
        return dataclasses.replace(task, options=task.options.model_copy(update=found))

    def own_head(self, config: Any) -> torch.nn.Module | None:
        options = self.options
        if not self._has_adapters:
            return None
        return AdapterHeads(config.hidden_size, options.domains, options.languages, options.heads == "mixture")

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = super().inputs(examples)
        if self._has_adapters:
            numbers = torch.from_numpy(np.stack([each["adapters"] for each in examples]))
            inputs |= {
                name: numbers[:, [n]] * inputs["attention_mask"] for n, name in enumerate(("domains", "languages"))
            }
        return inputs

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if not self._has_adapters:
            return super().forward(model, inputs)
        text = dict(inputs)
        numbers = text.pop("domains"), text.pop("languages")
        _, layer = output_layer(model, len(self.tags))
        with layer.register_forward_pre_hook(lambda _, states: (model.own_head(states[0], *numbers),)):
            return super().forward(model, text)

    def labels_in(self, record: Record) -> list[str]:
        return [kind if self._pooled else f"{record.pair}/{kind}" for kind in super().labels_in(record)]

    @functools.cached_property
    def tags(self) -> list[str]:
        if self._pooled:
            return super().tags
        return [f"{domain}/{tag}" for domain, head in self._heads.items() for tag in head.task.tags]

    def with_outputs(self, names: Sequence[str]) -> Self:
        if self._pooled:
            return super().with_outputs(names)
        parts = [name.partition("/") for name in names]
        kinds = {f"{domain}/{tag[2:]}": 0 for domain, _, tag in parts if tag.startswith("B-")}
        if not kinds:
            raise InputError("This model has one head for all domains. Add options.heads=pooled.")
        return dataclasses.replace(self, label_counts=kinds, output_names=list(names))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        encoded: dict[int, Encoded] = {}
        for domain in {record.pair for record in records}:
            numbers = [number for number, record in enumerate(records) if record.pair == domain]
            head, own = self._head_of(domain)
            added = {"head": np.array([own.start, own.stop], dtype=np.int32)}
            if self._has_adapters:
                added["adapters"] = self._adapter_numbers(domain or "")
            for number, item in zip(numbers, head.encode([records[n] for n in numbers]), strict=True):
                examples = [each | added for each in item.examples]
                encoded[number] = dataclasses.replace(item, examples=examples)
        return [encoded[number] for number in range(len(records))]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        if self._has_adapters:
            examples = [
                each | {"adapters": np.where(rng.random(2) < _WITHOUT_ADAPTERS, 0, each["adapters"])}
                for each in examples
            ]
        batch = super().collate([each | {"tags": each["tags"] + each["head"][0]} for each in examples], rng)
        heads = np.repeat([each["head"] for each in examples], [len(each["at"]) for each in examples], axis=0)
        return dataclasses.replace(batch, answers=batch.answers | {"heads": torch.from_numpy(heads)})

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = super().logits(model, batch)
        heads = batch.answers.get("heads")
        if heads is None:  # in prediction, `decode` picks the head
            return logits
        outputs = torch.arange(logits.shape[1], device=logits.device)
        return logits.masked_fill((outputs < heads[:, :1]) | (outputs >= heads[:, 1:]), MASKED_LOGIT)

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        logits = super().rows_of(item, outputs)
        own = self._head_of(item.record.pair).outputs
        rows = np.full_like(logits, MASKED_LOGIT)
        rows[:, own] = logits[:, own]
        return rows

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        head, own = self._head_of(item.record.pair)
        return head.decode(item, [output[:, own] for output in outputs])

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        head, own = self._head_of(item.record.pair)
        return [*head.judge(item, [output[:, own] for output in outputs]), str(item.record.pair).lstrip("/")]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        """Each domain has an F1 of its own, and weighs the same in `mean_f1`."""
        counts = {domain: Counts() for domain in sorted({domain for *_, domain in outcomes})}
        for *stored, domain in outcomes:
            outcome = SpanOutcome.read(stored)
            counts[domain].add(outcome.gold, outcome.predicted, outcome.correct)
        own = {f"{domain}_f1": found.micro()["f1"] for domain, found in counts.items()}
        per_label = {f"{name}/{kind}": row for name, each in counts.items() for kind, row in each.per_label().items()}
        plain = self._plain().score(outcomes).metrics
        return Scores({"mean_f1": statistics.fmean(own.values())} | plain | own, per_label)

    @property
    def _pooled(self) -> bool:
        return self.options.heads != "domain"

    @property
    def _has_adapters(self) -> bool:
        return self.options.heads in ("adapters", "mixture")

    def _adapter_numbers(self, origin: str) -> np.ndarray:
        """Number a text's domain and its language from 1. One that has no adapter is 0."""
        domain, _, language = origin.partition("/")
        pairs = (domain, self.options.domains), (language, self.options.languages)
        known = [(name, [each.casefold() for each in names]) for name, names in pairs]
        return np.array([names.index(name) + 1 if name in names else 0 for name, names in known], dtype=np.int32)

    def _plain(self, kinds: Sequence[str] = (), outputs: Sequence[str] = ()) -> EntityRecognition:
        return EntityRecognition(
            self.tokenizer, self.options, dict.fromkeys(kinds, 0), list(outputs), data_rules=self.data_rules
        )

    @functools.cached_property
    def _heads(self) -> dict[str, _Head]:
        if self._pooled:
            return {"": _Head(self._plain(self.labels, self.output_names), slice(0, len(self.tags)))}
        kinds = defaultdict(list)
        for label in self.labels:
            domain, _, kind = label.partition("/")
            kinds[domain].append(kind)
        heads = {}
        start = 0
        for domain, own in kinds.items():
            task = self._plain(own)
            heads[domain] = _Head(task, slice(start, start + len(task.tags)))
            start += len(task.tags)
        return heads

    def _head_of(self, domain: str | None) -> _Head:
        name = "" if self._pooled else str(domain)
        if name not in self._heads:
            raise InputError("One domain has no entities at all. Does data.domain name the right column?")
        return self._heads[name]
