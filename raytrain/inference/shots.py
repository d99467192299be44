"""Taking the shots of a prompt from a labelled file."""

import itertools
import os
from collections import defaultdict

from raytrain.config.overrides import Overrides
from raytrain.data.io.reading import ReadReport
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.files import labelled_records
from raytrain.inference.output import File
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core.shots import Shot, TakesShots


def shots_in(model: SavedModel, count: int, file: File | None, reading: Overrides) -> list[Record]:
    """Return the file's first records. If they have labels, those take turns."""
    if file is None or count < 1:
        raise InputError("Shots need both a number (--shots) and a file to take them from (--shots-from).")
    if not isinstance(model.task, TakesShots):
        raise InputError("Only the prompted task, and those that write, take shots. Add task=prompted.")
    by_label: dict[str, list[Record]] = defaultdict(list)
    for record in labelled_records(model, file, reading, ReadReport()):
        with_this_label = by_label[str(model.task.labels_in(record))]
        if len(with_this_label) < count and record.answer:
            with_this_label.append(record)
    shots = [record for turn in itertools.zip_longest(*by_label.values()) for record in turn if record]
    if len(shots) < count:
        raise InputError(f"{os.fspath(file)} has only {len(shots):,} records to take {count:,} shots from.")
    return shots[:count]


def with_shots_from(
    model: str, use: dict[str, object], count: int, file: File | None, reading: Overrides
) -> dict[str, object]:
    """Return a model's overrides with `options.shots` added, if any shots are asked for."""
    if not (count or file):
        return use
    records = shots_in(SavedModel.find(model, use), count, file, reading)
    return use | {"options.shots": [Shot.of(record).model_dump(exclude_none=True) for record in records]}
