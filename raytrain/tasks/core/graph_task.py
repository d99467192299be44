"""What the tasks share that read a text beside a graph."""

from typing import Any

import numpy as np
from pydantic import field_validator

from raytrain.config.data import Data
from raytrain.config.paths import names_a_checkpoint
from raytrain.config.section import Section
from raytrain.data.io.sources import under_root
from raytrain.data.keywords import check_language
from raytrain.data.knowledge.graph import Graph
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.storage import locate
from raytrain.tasks.core.knowledge import KnowledgeTask, Records, stored_index


class GraphOptions(Section):
    """How a text's mentions are found."""

    language: str = "english"
    """Whose stemmer and stop words are used in matching names."""

    @field_validator("language")
    @classmethod
    def _has_a_stemmer(cls, value: str) -> str:
        return check_language(value)


class GraphTask(KnowledgeTask):
    """A task whose model is a bare encoder, with layers of its own on top. Entities' vectors are inputs to those."""

    Kind = Graph
    knowledge: Graph
    data_keys = ("graph", "dictionary")
    head = "AutoModel"

    def read_knowledge(self, data: Data, records: Records) -> Graph:
        if not data.graph:
            if self.knowledge is None or self.knowledge.held_out:
                raise InputError("This task needs data.graph: a file of triples, or a model for link_prediction.")
            return self.knowledge.with_texts(data)
        return (_graph_of_a_model(data) or Graph.read(data)).with_texts(data)

    def check(self, config: Any) -> None:
        hf.require_one_stack(config)
        super().check(config)


def _graph_of_a_model(data: Data) -> Graph | None:
    """Return the graph and the vectors of the model that `data.graph` names, or None if it names files of triples."""
    address = under_root(data.root, data.graph[0])
    if len(data.graph) > 1 or address.startswith(("https://", "http://", "hf://")) or locate(address).is_file():
        return None
    location = hf.model_location(address)
    if location is None or not ((location / "config.json").is_file() or names_a_checkpoint(address)):
        return None
    folder = hf.find_folder(address, weights=True)
    graph = Graph.in_folder(folder)
    if graph is None:
        raise InputError(f"data.graph: {address} is a model that has no graph.")
    if graph.encoded_vectors:
        return graph
    vectors = stored_index(folder)
    if vectors is None:  # the model stands in for that of a stage which has not run
        vectors = np.zeros((len(graph.entities), hf.load_config(folder, address).hidden_size))
    return graph.with_vectors(vectors)
