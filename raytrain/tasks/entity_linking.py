"""From a plain text to concepts: one model finds the entities, and a linker gives each its id."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, Encoded, Record
from raytrain.tasks.core.parts import AssembledTask, Part
from raytrain.tasks.core.task import Scores, TaskProperties
from raytrain.tasks.linking import Linking, LinkingOptions, best_concept

RECOGNIZER = "recognizer"
"""The subfolder that holds the model for entities."""


@dataclasses.dataclass(frozen=True)
class EntityLinking(Linking, AssembledTask):
    """The task's own model is the linker. A record's `answer` has the start, the end and the concepts of each entity.

    An encoded record's `extra` is the entities that were found.
    """

    options: LinkingOptions
    metrics = ("f1", "precision", "recall", "span_f1")
    properties = TaskProperties(
        scoring="an entity is right with its exact span and its concept; span_f1 leaves the concept out",
        uses_pooler=False,
        exportable=False,
    )
    how_to_assemble = "entity_linking is not trained. Train a model for entities and a linker, and run `raytrain link`."

    recognizer: Part | None = None

    def with_parts(self, folder: Path, open_part: Callable[[Path], Part]) -> Self:
        return dataclasses.replace(self, recognizer=open_part(folder / RECOGNIZER))

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "text").holding("document")}
        if labelled:
            columns["entities"] = Column.named("data.label", reading.label, "entities", "spans")
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        if labelled and cells["entities"] is None:
            raise BadRow("there is no list of entities")
        record = super().parse(cells, labelled)
        if not labelled:
            return record
        gold = [[start, end, concepts] for (start, end, _), concepts in zip(record.extra, record.answer, strict=True)]
        return dataclasses.replace(record, answer=gold, extra=None)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        assert self.recognizer
        encoded = []
        for record, found in zip(records, self.recognizer.predict([Record(r.text) for r in records]), strict=True):
            spans = [[each["start"], each["end"], each["label"]] for each in found["entities"]]
            (item,) = super().encode([Record(record.text, extra=spans)])
            encoded.append(dataclasses.replace(item, record=dataclasses.replace(record, extra=spans)))
        return encoded

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        """Count the gold entities, the found ones, those with the right span, and those with the right concept too."""
        gold = {(a, b): {each for own in concepts for each in own} or {None} for a, b, concepts in item.record.answer}
        links = (best_concept(ranked, self.options.threshold) for ranked in self.ranked(item, outputs))
        found = {(start, end): link for (start, end, _), link in zip(item.record.extra, links, strict=True)}
        both = found.keys() & gold.keys()
        return [len(gold), len(found), len(both), sum(found[span] in gold[span] for span in both)]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        gold, found, placed, linked = np.sum(outcomes, axis=0).tolist()
        metrics = {"f1": 2 * linked / max(gold + found, 1), "precision": linked / max(found, 1)}
        return Scores(metrics | {"recall": linked / max(gold, 1), "span_f1": 2 * placed / max(gold + found, 1)})
