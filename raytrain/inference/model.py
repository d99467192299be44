"""A trained model, ready to predict and to be scored."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.overrides import Overrides
from raytrain.config.validation import some
from raytrain.data.io.reading import ReadReport, in_chunks
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, check_probabilities, outcomes_for, predictions_for
from raytrain.inference.files import Predictor, answer_file, labelled_records, split_overrides
from raytrain.inference.output import File, Output
from raytrain.inference.saved_model import Input, SavedModel
from raytrain.inference.shots import shots_in
from raytrain.metrics.text import UNSEEN
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.shots import TakesShots


@dataclass(frozen=True)
class Evaluation:
    """An evaluation holds a model's scores on one labelled file, with warnings about anything that may distort them."""

    examples: int
    metrics: dict[str, float]
    per_label: dict[str, dict[str, float]]
    scoring: str | None
    warnings: list[str]


class Model:
    """A trained model, loaded from a model folder, a run folder, a bucket's address or a hub name."""

    def __init__(self, source: File, device: str | None = None, overrides: Overrides = ()) -> None:
        of_model, others = split_overrides(overrides)
        if others:
            key = next(iter(others))
            raise InputError(f"{key} is not about the model. Only task, options and data.max_length are.")
        self._saved = SavedModel.find(os.fspath(source), of_model)
        self._task = self._saved.task
        self._module = self._saved.module(device)
        for warning in self._saved.warnings:
            logging.getLogger("raytrain").warning(warning)

    @property
    def task(self) -> str:
        return self._saved.metadata.task

    @property
    def labels(self) -> tuple[str, ...]:
        return self._task.labels

    def predict(self, inputs: Iterable[Input], probabilities: bool = False) -> list[dict[str, Any]]:
        """Return a prediction for each input: a text, a tuple of two texts, a list of words or a row of named cells."""
        if isinstance(inputs, str):
            raise InputError("predict takes a list of inputs. For one text, pass [text].")
        records = (self._saved.record(number, item) for number, item in enumerate(inputs))
        predictor = self._predictor(probabilities)
        return [answer for answers in predictor(in_chunks(records, *EVALUATION_CHUNK)) for answer in answers]

    def predict_file(
        self,
        file: File,
        output: File,
        overrides: Overrides = (),
        keep: Sequence[str] = (),
        *,
        probabilities: bool = False,
        format: str | None = None,
        from_name: str = "label",
        to_name: str = "text",
    ) -> int:
        """Write the prediction for each record of `file`, in order, and return how many. A failure writes nothing.

        By default the format is the one that the output's name says. `from_name` and `to_name` are for Label Studio.
        """
        target = Output.named(output, format, file, self._saved.name, from_name, to_name)
        predictor = self._predictor(probabilities)
        return target.write(answer_file(self._saved, file, overrides, keep, predictor, target.entry))

    def stream(
        self, file: File, overrides: Overrides = (), keep: Sequence[str] = (), probabilities: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yield the prediction for each record of `file`, with its columns in `keep`, reading the file as it goes."""
        return answer_file(self._saved, file, overrides, keep, self._predictor(probabilities))

    def evaluate(
        self, file: File, overrides: Overrides = (), shots: int = 0, shots_from: File | None = None
    ) -> Evaluation:
        """Score the model on a labelled file.

        A model that takes a prompt may first be shown `shots` answered records of the file `shots_from`.
        """
        task = self._task
        if shots or shots_from:
            shown = shots_in(self._saved, shots, shots_from, overrides)
            assert isinstance(task, TakesShots)
            task = task.with_shots(shown)
        report = ReadReport()
        outcomes = []
        labels: set[str] = set()
        truncated = 0
        unseen = 0
        for chunk in in_chunks(labelled_records(self._saved, file, overrides, report), *EVALUATION_CHUNK):
            items = task.encode(chunk)
            outcomes += outcomes_for(task, self._module, items, BATCH_SIZE)
            labels |= {label for record in chunk for label in task.labels_in(record)}
            truncated += sum(item.truncated for item in items)
            unseen += sum(item.caution == UNSEEN for item in items)
        if outcomes:
            outcomes = capabilities.settle(task, outcomes)
        if not outcomes:
            raise InputError(f"{os.fspath(file)} has no records to score.")
        warnings = []
        if report.bad_count:
            warnings.append(f"{report.bad_count:,} bad rows were left out:{report.listing()}")
        unknown = labels - set(self.labels)
        if self.labels and unknown:
            names = some(sorted(unknown))
            warnings.append(f"The model does not know {len(unknown):,} of the labels ({names}); they count as misses.")
        if len(self.labels) > 1 and not labels:
            warnings.append("No record has a label. Does data.label name the right column?")
        if truncated:
            warnings.append(f"{truncated:,} texts were cut to {task.tokenizer.max_length} tokens.")
        if unseen:
            warnings.append(f"{unseen:,} records {UNSEEN}. To score them rightly, train the model again.")
        scores = task.score(outcomes)
        return Evaluation(
            len(outcomes), scores.metrics, scores.per_label, task.properties.scoring, warnings + report.repairs
        )

    def _predictor(self, probabilities: bool) -> Predictor:
        if probabilities:
            check_probabilities(self._task)
        answer = functools.partial(predictions_for, self._task, self._module, probabilities=probabilities)
        return functools.partial(map, answer)
