"""Several labelled tasks for one encoder-decoder, each told apart by its template, as T5 was trained."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, Encoded, Record, as_text, fold
from raytrain.errors import InputError
from raytrain.tasks.core.capabilities import MixesSources, SampleRecord
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.task import Scores
from raytrain.tasks.core.templates import Template
from raytrain.tasks.seq2seq import Seq2SeqOptions, SequenceToSequence


class MultitaskOptions(Seq2SeqOptions):
    """The options of generation, with a template for each task in place of the one."""

    template: Literal["{text}"] = "{text}"
    templates: dict[str, Template] = Field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Multitask(SequenceToSequence, MixesSources, SampleRecord):
    """A record's `extra` is the name of its task: that of its entry in `data.mix`, or else its cell `task`."""

    Options = MultitaskOptions
    options: MultitaskOptions
    metrics = ("mean_rougeL", *SequenceToSequence.metrics)
    properties = dataclasses.replace(
        SequenceToSequence.properties,
        why_no_student="The multitask task cannot be distilled. Distil each of its tasks.",
    )

    source: str | None = None

    def for_source(self, name: str) -> Self:
        if name not in self.options.templates:
            raise InputError(f"data.mix.{name} needs a template of the same name in options.templates.")
        return dataclasses.replace(self, source=name)

    def for_route(self, route: str) -> None:
        return None

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        if not self.options.templates:
            raise InputError('The multitask task needs options.templates, such as {summary: "summarize: {text}"}.')
        if self.source:
            return self._single(self.source).columns(reading, labelled)
        columns = self._single(None).columns(reading.model_copy(update={"text_pair": None}), labelled)
        columns["task"] = Column.named("data.domain", reading.domain, "task")
        return columns | {"pair": Column.named("data.text_pair", reading.text_pair, "text_pair", required=False)}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        names = {fold(name): name for name in self.options.templates}
        name = self.source or names.get(fold(as_text(cells["task"], "task")))
        if name is None:
            raise BadRow(f"the task is none of {', '.join(self.options.templates)}")
        if "{text_pair}" not in self.options.templates[name]:
            cells = {role: cell for role, cell in cells.items() if role != "pair"}
        elif cells.get("pair") is None:
            raise BadRow("this task needs a second text")
        return dataclasses.replace(super().parse(cells, labelled), extra=name)

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b", "c", extra=next(iter(self.options.templates)))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        by_task = {
            name: iter(self._single(name).encode([record for record in records if record.extra == name]))
            for name in {record.extra for record in records}
        }
        return [next(by_task[record.extra]) for record in records]

    def judge(self, item: Encoded, outputs: Sequence[Generated]) -> Any:
        return super().judge(item, outputs) | {"task": item.record.extra}

    def score(self, outcomes: Sequence[Any]) -> Scores:
        """Each task has scores of its own, and weighs the same in `mean_rougeL`."""
        plain = self._single(None)
        names = sorted({outcome["task"] for outcome in outcomes})
        own = {name: plain.score([each for each in outcomes if each["task"] == name]).metrics for name in names}
        by_task = {f"{name}_{key}": own[name][key] for name in names for key in ("rougeL", "exact_match")}
        mean = statistics.fmean(each["rougeL"] for each in own.values())
        return Scores({"mean_rougeL": mean} | plain.score(outcomes).metrics | by_task)

    def _single(self, name: str | None) -> SequenceToSequence:
        template = self.options.templates[name] if name else "{text}"
        options = self.options.model_copy(update={"template": template})
        return SequenceToSequence(self.tokenizer, options, data_rules=self.data_rules)
