"""Answered examples that go before each prompt, for a model that has not been trained on the task."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from pydantic import ConfigDict, Field

from raytrain.config.section import Section
from raytrain.data.records import Record
from raytrain.tasks.core.task import Task
from raytrain.tasks.core.templates import Part, joined, spaced

BETWEEN_SHOTS = "\n\n"


class Shot(Section):
    """One answered example."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    text: str
    text_pair: str | None = None
    answer: str

    @classmethod
    def of(cls, record: Record) -> Self:
        """A record with several references is shown with its first."""
        answer = record.answer[0] if isinstance(record.answer, list) else record.answer
        return cls(text=record.text, text_pair=record.pair, answer=answer)


class ShotOptions(Section):
    """The option of every task that takes shots."""

    shots: tuple[Shot, ...] = Field(default=(), max_length=100)


class TakesShots(Task):
    """A task that puts a text into a prompt."""

    options: ShotOptions

    def with_shots(self, records: Sequence[Record]) -> Self:
        """Return this task with these answered records before each text."""
        return dataclasses.replace(
            self, options=self.options.model_copy(update={"shots": tuple(map(Shot.of, records))})
        )

    def shown(self, prompt_for: Callable[[Record], list[Part]], words_for: Callable[[str], str] = str) -> list[Part]:
        """Return the parts that go before a record's own prompt. A long text may be cut, and an answer may not."""
        parts = []
        for shot in getattr(self.options, "shots", ()):  # a user's subclass may have options of another class
            prompt = prompt_for(Record(shot.text, shot.text_pair))
            parts += [*prompt, Part(spaced(joined(prompt), words_for(shot.answer)) + BETWEEN_SHOTS, may_be_cut=False)]
        return parts
