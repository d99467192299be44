"""What classification and multi-label classification share: how labels are found in a row, and spelt."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from raytrain.config.data import ReadOptions
from raytrain.data.labels import LabelNormalizer, is_flag_set
from raytrain.data.records import Column, Holds, Record
from raytrain.tasks.core.sequence import SequenceTask

_OWN_COLUMN = "label "


class ClassTask(SequenceTask):
    """A task that gives labels to a text.

    If the labels are in `data.label_columns` or in a vector, `parse_answer` is given a mapping from each label to its
    flag.
    """

    answer_holds: ClassVar[Holds]

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = holding(super().columns(reading, labelled), self.answer_holds)
        if labelled and reading.label_columns:
            del columns["answer"]
            columns |= {_OWN_COLUMN + name: Column("data.label_columns", (name,)) for name in reading.label_columns}
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        flags = {role.removeprefix(_OWN_COLUMN): cell for role, cell in cells.items() if role.startswith(_OWN_COLUMN)}
        record = super().parse({**cells, "answer": flags} if flags else cells, labelled)
        if not labelled or self.data_rules == 1:
            return record
        given = self.labels_in(record)
        usual = [label if label in self.label_counts else self._spellings.canonical(label) for label in given]
        if usual == given:
            return record
        answer = usual[0] if isinstance(record.answer, str) else sorted(set(usual))
        fault = "a label was another spelling of one that is known, as 1.0 is of 1, and counts as that one"
        return dataclasses.replace(record, answer=answer, mended=fault)

    def with_labels(self, counts: Mapping[str, int]) -> Self:
        if self.data_rules == 1:
            return super().with_labels(counts)
        spellings = LabelNormalizer(list(counts))
        merged = Counter[str]()
        for label, count in counts.items():
            merged[spellings.canonical(label)] += count
        return super().with_labels(merged)

    @functools.cached_property
    def _spellings(self) -> LabelNormalizer:
        return LabelNormalizer(self.labels)


def holding(columns: Mapping[str, Column], answer: Holds) -> dict[str, Column]:
    """Mark what the columns hold, for a task that gives one answer for a text or a pair."""
    return {
        role: column.holding(answer if role == "answer" else column.holds or "text") for role, column in columns.items()
    }


def labels_set_in(flags: Mapping[str, Any]) -> list[str]:
    """Return the labels whose flags are set."""
    return [label for label, flag in flags.items() if is_flag_set(flag)]
