"""Frozen vectors for texts and for their words, from any encoder or from the body of a trained model."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, embed, outputs_for
from raytrain.inference.saved_model import SavedModel
from raytrain.models import hf
from raytrain.tasks.core.task import TaskProperties
from raytrain.tasks.ner import EntityRecognition


class WordStates(EntityRecognition):
    """Reads a text as `ner` does, and gives each word's last hidden state where that gives its logits."""

    head = "AutoModel"
    properties = TaskProperties(uses_pooler=False)

    def head_config(self) -> dict[str, Any]:
        return {}

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        states: torch.Tensor = model(**inputs).last_hidden_state
        return states


class Encoder:
    """The body of a model, loaded to give vectors."""

    def __init__(self, name: str, task: str) -> None:
        hf.quiet()
        folder = hf.find_folder(name, weights=True)
        if hf.has_decoder(hf.load_config(folder, name)):
            raise InputError(f"Vectors come from a model with one stack of layers, and {name} has two.")
        saved = SavedModel.open(folder, name, {"task": task})
        self._task = saved.task
        self._module = saved.module()

    @classmethod
    def of_texts(cls, name: str) -> Self:
        return cls(name, "retrieval")

    @classmethod
    def of_words(cls, name: str) -> Self:
        return cls(name, f"{__name__}:{WordStates.__name__}")

    def texts(self, records: Sequence[Record]) -> np.ndarray:
        """Return a vector of length 1 for each record. A pair is read as one text."""
        return embed(self._task, self._module, (f"{each.text} {each.pair or ''}".strip() for each in records))

    def words(self, records: Sequence[Record]) -> np.ndarray:
        """Return a vector for each word of each record in turn. The words are those of `units.words_of`."""
        assert isinstance(self._task, WordStates)
        items = self._task.encode(records)
        outputs = outputs_for(self._task, self._module, items, BATCH_SIZE)
        return np.concatenate(list(map(self._task.rows_of, items, outputs)))
