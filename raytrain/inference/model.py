"""A trained model, ready to predict and to be scored."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytrain.config.job import Reading
from raytrain.config.loading import Overrides, parse_overrides
from raytrain.config.validation import validate
from raytrain.data.prepare import EVALUATION_CHUNK
from raytrain.data.reading import Leftovers, in_chunks, read_records
from raytrain.data.records import BadRow, Record
from raytrain.data.sources import find_sources
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.inference.folder import describe
from raytrain.inference.running import outcomes_for, outputs_for
from raytrain.storage import locate
from raytrain.storage.local import naming_failures, replacing
from raytrain.tasks import pretrained, task_class
from raytrain.tasks.blueprint import DEFAULT_MAX_LENGTH

BATCH_SIZE = 16

Input = str | tuple[str, str] | list[str] | Mapping[str, Any]
File = str | os.PathLike[str]


@dataclass(frozen=True)
class Evaluation:
    examples: int
    metrics: dict[str, float]
    per_label: dict[str, dict[str, float]]
    scoring: str | None
    warnings: list[str]


class Model:
    """A model folder, run folder, s3:// address or hub name, loaded on a GPU if there is one."""

    def __init__(self, source: File, device: str | None = None) -> None:
        pretrained.quiet()
        name = os.fspath(source)
        folder = pretrained.find_folder(name, weights=True)
        config = pretrained.load_config(folder, name)
        self._description = description = describe(folder, config)
        cls = task_class(description.task)
        limit = pretrained.length_limit(pretrained.skeleton(cls.head, copy.deepcopy(config))) or DEFAULT_MAX_LENGTH
        tokenizer = Tokenizer(pretrained.load_tokenizer(folder, name), description.max_length or limit)
        task = cls(tokenizer, validate(cls.Options, description.options, name, prefix="options."))
        if task.head_config():
            task = task.with_outputs([config.id2label[index] for index in range(config.num_labels)])
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_id
        pretrained.weight_files(folder, name)
        module, fresh = pretrained.load_weights(cls.head, folder, config)
        if fresh:
            raise InputError(f"{name} is not trained for {description.task}: it has no weights for {fresh[0]}.")
        self._task = task
        self._module = module.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()

    @property
    def task(self) -> str:
        return self._description.task

    @property
    def labels(self) -> tuple[str, ...]:
        return self._task.labels

    def predict(self, inputs: Iterable[Input]) -> list[dict[str, Any]]:
        """One prediction for each input: a text, a tuple of two texts, a list of words, or a row with named cells."""
        if isinstance(inputs, str):
            raise InputError("predict takes a list of inputs. For one text, pass [text].")
        return list(self._predict(self._record(number, item) for number, item in enumerate(inputs)))

    def predict_file(self, file: File, output: File, overrides: Overrides = ()) -> int:
        """Write one JSON line for each record of `file`, in order, and return how many. A failure writes nothing."""
        target = locate(output)
        if target.path is None:
            raise InputError(f"The output must be a local file, not {target}.")
        if target.path.is_dir() or (target.path.exists() and Path(file).exists() and target.path.samefile(file)):
            raise InputError(f"The output {target} is a folder, or is the input itself. Name a new file.")
        count = 0
        with naming_failures("write", target.path), replacing(target.path) as draft, draft.open("wb") as lines:
            for prediction in self.stream(file, overrides):
                lines.write(json.dumps(prediction, ensure_ascii=False).encode() + b"\n")
                count += 1
        return count

    def stream(self, file: File, overrides: Overrides = ()) -> Iterator[dict[str, Any]]:
        """The prediction for each record of `file`, without holding the file in memory."""
        reading = self._reading(file, overrides)
        if reading.bad_rows == "skip":
            raise InputError("predict answers every row, so that lines match up; it cannot skip bad ones.")
        return self._predict(self._records(file, reading, Leftovers(), labelled=False))

    def evaluate(self, file: File, overrides: Overrides = ()) -> Evaluation:
        leftovers, outcomes = Leftovers(), []
        unknown: set[str] = set()
        truncated = 0
        records = self._records(file, self._reading(file, overrides), leftovers, labelled=True)
        for chunk in in_chunks(records, *EVALUATION_CHUNK):
            items = self._task.encode(chunk)
            outcomes += outcomes_for(self._task, self._module, items, BATCH_SIZE)
            unknown |= {label for record in chunk for label in self._task.labels_in(record)} - set(self.labels)
            truncated += sum(item.truncated for item in items)
        if not outcomes:
            raise InputError(f"{os.fspath(file)} has no records to score.")
        warnings = [f"{leftovers.bad_count:,} bad rows were left out:{leftovers.listing()}"] * bool(leftovers.bad_count)
        if unknown:
            names = ", ".join(f"{label!r:.40}" for label in sorted(unknown)[:5])
            warnings.append(f"The model does not know {len(unknown):,} of the labels ({names}); they count as misses.")
        if truncated:
            warnings.append(f"{truncated:,} texts were cut to {self._task.tokenizer.max_length} tokens.")
        scores = self._task.score(outcomes)
        return Evaluation(len(outcomes), scores.metrics, scores.per_label, self._task.scoring, warnings)

    def _predict(self, records: Iterable[Record]) -> Iterator[dict[str, Any]]:
        for chunk in in_chunks(records, *EVALUATION_CHUNK):
            items = self._task.encode(chunk)
            yield from map(self._task.decode, items, outputs_for(self._task, self._module, items, BATCH_SIZE))

    def _record(self, number: int, item: Input) -> Record:
        columns = self._task.columns(self._description.reading, labelled=False)
        if isinstance(item, Mapping):
            cells = {role: column.or_named(role).find(item) for role, column in columns.items()}
        else:
            parts = item if isinstance(item, tuple) else (item,)
            cells = dict(zip(columns, parts, strict=False)) if len(parts) == len(columns) else {}
        try:
            if not cells or None in cells.values():
                raise BadRow(f"this model takes {' and '.join(column.names[0] for column in columns.values())}")
            return self._task.parse(cells, labelled=False)
        except BadRow as reason:
            raise InputError(f"Input {number}: {reason}.") from None

    def _reading(self, file: File, overrides: Overrides) -> Reading:
        """Column names carry over from training. The layout does too, to a file of the same kind."""
        kept = {"text", "text_pair", "label", "target"}
        if Path(os.fspath(file).lower().removesuffix(".gz")).suffix == self._description.suffix:
            kept |= {"format", "separator", "columns", "records", "unit"}
        changes = {key.removeprefix("data."): value for key, value in parse_overrides(overrides).items()}
        return validate(Reading, self._description.reading.model_dump(include=kept) | changes, "Override", "data.")

    def _records(self, file: File, reading: Reading, leftovers: Leftovers, labelled: bool) -> Iterator[Record]:
        for record, _ in read_records(find_sources([os.fspath(file)]), self._task, reading, leftovers, labelled):
            if not (leftovers.bad_count and reading.bad_rows == "error"):  # read on only to list the rest
                yield record
        leftovers.refuse_bad_rows(reading, can_skip=labelled)
