"""A trained model's own data: found again through its provenance, or in a file that the user names."""

import random
from collections.abc import Iterator

from raytrain.config.data import Data
from raytrain.config.overrides import Overrides
from raytrain.config.validation import validate
from raytrain.data.io.reading import ReadReport, in_chunks, sample_evenly
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.preparation.labelled import prepare
from raytrain.data.prepared import Prepared
from raytrain.data.records import Example, Record, packed
from raytrain.errors import InputError
from raytrain.inference.files import labelled_records
from raytrain.inference.saved_model import SavedModel
from raytrain.storage import Location


def dev_records(model: SavedModel, file: str | None, storage: Location) -> list[Record]:
    """Return the labelled records of `file`, or with no file those of the model's own dev split."""
    if file:
        return list(labelled_records(model, file, (), ReadReport()))
    dev = _prepared(model, storage).open().get("dev")
    if not dev:
        raise InputError("It was trained with no dev data.")
    return list(dev.records())


def training_sample(model: SavedModel, count: int, storage: Location, advice: str) -> list[Example]:
    """Return a fixed sample of the model's own training examples. An error ends with `advice`."""
    try:
        examples = _prepared(model, storage).training_examples(model.task)
        return examples.take(random.Random(0).sample(range(len(examples)), min(count, len(examples))))
    except InputError as error:
        raise InputError(f"Cannot read the training data of {model.name}. {error}\n{advice}") from None


def file_sample(model: SavedModel, count: int, file: str, overrides: Overrides) -> list[Example]:
    """Return examples that are spread evenly over a labelled file."""
    sample = sample_evenly(_examples(model, file, overrides), count)
    if not sample:
        raise InputError(f"{file} has no records.")
    return sample


def _examples(model: SavedModel, file: str, overrides: Overrides) -> Iterator[Example]:
    task = model.task
    for chunk in in_chunks(labelled_records(model, file, overrides, ReadReport()), *EVALUATION_CHUNK):
        if task.labels and any({*task.labels_in(record)} - {*task.labels} for record in chunk):
            raise InputError(f"{file} has labels that {model.name} does not know.")
        yield from packed(task, [example for item in task.encode(chunk) for example in item.examples])


def _prepared(model: SavedModel, storage: Location) -> Prepared:
    provenance = model.provenance()
    data = provenance.get("job", {}).get("data", {})
    if not (data.get("train") or data.get("mix")):
        raise InputError("It has no record of the data that it was trained on.")
    as_in_training = type(model.task)(model.task.tokenizer, model.task.options)
    prepared = prepare(validate(Data, data, model.name), as_in_training, storage)
    if not {*prepared.files.values()} <= {*provenance["files"].values()}:
        raise InputError("Its data has changed since it was trained.")
    return prepared
