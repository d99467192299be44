"""A trained model, ready to predict and to be scored."""

import functools
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.overrides import Overrides
from raytrain.config.validation import some
from raytrain.data.io.reading import ReadReport, in_chunks
from raytrain.data.labelled.encoding import EVALUATION_CHUNK
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, check_probabilities, outcomes_for, predictions_for
from raytrain.inference.files import Answering, answer_file, labelled_records, use_and_reading
from raytrain.inference.output import File, Output
from raytrain.inference.saved_model import Input, SavedModel
from raytrain.metrics.text import UNSEEN
from raytrain.tasks.core import capabilities
from raytrain.tasks.prompted import Prompted


@dataclass(frozen=True)
class Evaluation:
    examples: int
    metrics: dict[str, float]
    per_label: dict[str, dict[str, float]]
    scoring: str | None
    warnings: list[str]


class Model:
    """A model folder, run folder, s3:// address or hub name."""

    def __init__(self, source: File, device: str | None = None, overrides: Overrides = ()) -> None:
        use, others = use_and_reading(overrides)
        for key in others:
            raise InputError(f"{key} is not about the model. Only task, options and data.max_length are.")
        self._trained = SavedModel.find(os.fspath(source), use)
        self._task, self._module = self._trained.task, self._trained.module(device)
        for warning in self._trained.warnings:
            logging.getLogger("raytrain").warning(warning)

    @property
    def task(self) -> str:
        return self._trained.description.task

    @property
    def labels(self) -> tuple[str, ...]:
        return self._task.labels

    def predict(self, inputs: Iterable[Input], probabilities: bool = False) -> list[dict[str, Any]]:
        """One prediction for each input: a text, a tuple of two texts, a list of words, or a row with named cells."""
        if isinstance(inputs, str):
            raise InputError("predict takes a list of inputs. For one text, pass [text].")
        records = (self._trained.record(number, item) for number, item in enumerate(inputs))
        answering = self._answering(probabilities)
        return [answer for answers in answering(in_chunks(records, *EVALUATION_CHUNK)) for answer in answers]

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
        target = Output.named(output, format, file, self._trained.name, from_name, to_name)
        answering = self._answering(probabilities)
        return target.write(answer_file(self._trained, file, overrides, keep, answering, target.entry))

    def stream(
        self, file: File, overrides: Overrides = (), keep: Sequence[str] = (), probabilities: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The prediction for each record of `file`, with its columns in `keep`, without holding the file in memory."""
        return answer_file(self._trained, file, overrides, keep, self._answering(probabilities))

    def evaluate(
        self, file: File, overrides: Overrides = (), shots: int = 0, shots_from: File | None = None
    ) -> Evaluation:
        """A prompted model may first be shown `shots` answered records of the file `shots_from`."""
        task = self._task
        if shots or shots_from:
            shown = self._shots(shots, shots_from, overrides)
            if not isinstance(task, Prompted):
                raise InputError("Only the prompted task takes shots. Add task=prompted.")
            task = task.with_shots(shown)
        leftovers, outcomes = ReadReport(), []
        labels: set[str] = set()
        truncated = unseen = 0
        for chunk in in_chunks(labelled_records(self._trained, file, overrides, leftovers), *EVALUATION_CHUNK):
            items = task.encode(chunk)
            outcomes += outcomes_for(task, self._module, items, BATCH_SIZE)
            labels |= {label for record in chunk for label in task.labels_in(record)}
            truncated += sum(item.truncated for item in items)
            unseen += sum(item.caution == UNSEEN for item in items)
        if not (outcomes := outcomes and capabilities.settle(task, outcomes)):
            raise InputError(f"{os.fspath(file)} has no records to score.")
        warnings = [f"{leftovers.bad_count:,} bad rows were left out:{leftovers.listing()}"] * bool(leftovers.bad_count)
        if self.labels and (unknown := labels - set(self.labels)):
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
            len(outcomes), scores.metrics, scores.per_label, task.properties.scoring, warnings + leftovers.repairs
        )

    def _shots(self, count: int, file: File | None, overrides: Overrides) -> list[Record]:
        """The file's first records of each label, the labels taking turns."""
        if file is None or count < 1:
            raise InputError("Shots need both a number (--shots) and a file to take them from (--shots-from).")
        by_label: dict[str, list[Record]] = defaultdict(list)
        for record in labelled_records(self._trained, file, overrides, ReadReport()):
            if len(own := by_label[str(self._task.labels_in(record))]) < count:
                own.append(record)
        shots = [record for turn in itertools.zip_longest(*by_label.values()) for record in turn if record]
        if len(shots) < count:
            raise InputError(f"{os.fspath(file)} has only {len(shots):,} records to take {count:,} shots from.")
        return shots[:count]

    def _answering(self, probabilities: bool) -> Answering:
        if probabilities:
            check_probabilities(self._task)
        answer = functools.partial(predictions_for, self._task, self._module, probabilities=probabilities)
        return functools.partial(map, answer)
