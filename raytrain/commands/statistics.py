"""`raytrain statistics`: what a merge needs to know of a model's data."""

import torch

from raytrain.config.overrides import Overrides
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.merging import source_data, statistics
from raytrain.storage import locate
from raytrain.storage.local import scratch_folder


def write_statistics(name: str, file: str | None, overrides: Overrides, method: str, count: int, output: str) -> int:
    """Measure a model on `file` or, with none, on what it was trained on. Return how many examples went in."""
    if method not in statistics.METHODS:
        raise InputError(f"--method is {' or '.join(statistics.METHODS)}. An average needs no statistics.")
    if overrides and not file:
        raise InputError("Keys such as data.text say how to read the file of --data, and there is none.")
    if locate(output).is_file():
        raise InputError(f"{output} is already there. Name a new file.")
    model = SavedModel.find(name)
    statistics.refuse_unsuitable(method, model.task)
    module = model.torch_module("cuda" if torch.cuda.is_available() else "cpu")
    with scratch_folder() as scratch:
        if file:
            sample = source_data.file_sample(model, count, file, overrides)
        else:
            sample = source_data.training_sample(model, count, locate(scratch), "Name a file of its training data.")
        locate(output).write(statistics.as_file(statistics.measure(method, model.task, module, sample), method, model))
    return len(sample)
