"""TransE (Bordes et al., 2013): a vector for each entity and each relation of a graph, learnt from its triples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.core.triples import TripleOptions, TripleTask


class LinkPrediction(TripleTask):
    """The model is a table, which reads an entity as its number."""

    options: TripleOptions
    head = "AutoModel"

    def check(self, config: Any) -> None:
        if config.model_type != "transe":
            raise InputError("link_prediction needs model: transe, with weights: random. For an encoder, use kepler.")
        if 1 < config.num_entities != len(self.knowledge.entities):
            raise InputError(
                "The triples have entities that this model has no vectors for. Train a new one on them all."
            )

    def head_config(self) -> dict[str, Any]:
        return {"num_entities": len(self.knowledge.entities)}

    def entity_examples(self, entities: Sequence[int]) -> list[Example]:
        return [{"input_ids": np.array([entity], dtype=np.int32)} for entity in entities]
