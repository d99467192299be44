"""Questions over a graph, after KagNet (Lin et al., 2019) and MHGRN (Feng et al., 2020).

For each choice, the encoder reads the question with it, and attends to the paths that join their entities.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from raytrain.config.data import ReadOptions
from raytrain.data.knowledge.graph import Path
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.models.pooling import mean_pooled
from raytrain.tasks.core.capabilities import PacksExamples
from raytrain.tasks.core.graph_task import GraphOptions, GraphTask
from raytrain.tasks.core.task import MASKED_LOGIT, TaskProperties
from raytrain.tasks.multiple_choice import MAX_CHOICES, ChoiceOptions, ChoiceOutcome, MultipleChoice

_WIDTH = 100
_MISSED = -1
_LONGEST_QUESTION = 20_000
_OUT_OF_REACH = "have an answer that is not among the graph's candidates, and count as wrong (see options.candidates)"


class GraphQuestionOptions(ChoiceOptions, GraphOptions):
    """How much of the graph is looked at."""

    hops: int = Field(default=2, ge=1, le=2)
    paths: int = Field(default=16, ge=1, le=200)
    """The most paths for one choice."""
    candidates: int = Field(default=10, ge=2, le=MAX_CHOICES)
    """How many entities are the choices of a question that has none."""


class PathScorer(nn.Module):
    """Gives each choice a logit from its text and its paths, and each path its share of the attention."""

    def __init__(self, width: int, entity_width: int, relations: int) -> None:
        super().__init__()
        self.relations = nn.Embedding(2 * relations + 1, _WIDTH)
        self.path = nn.Sequential(nn.Linear(2 * _WIDTH + 3 * entity_width, _WIDTH), nn.Tanh())
        self.text = nn.Linear(width, _WIDTH)
        self.prior = nn.Parameter(torch.ones(2))
        self.plausibility = nn.Sequential(nn.Linear(2 * _WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 1))

    def forward(
        self, text: torch.Tensor, relations: torch.Tensor, entities: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """A path counts by how likely a random walk is to take it, and by how well it fits the text."""
        text = self.text(text)
        paths = self.path(torch.cat([self.relations(relations + 1).flatten(2), entities.flatten(2)], dim=2))
        fits = (paths * text[:, None]).sum(dim=2) / _WIDTH**0.5 + self.prior[0] * weights.clamp(min=1e-9).log()
        fits = fits.masked_fill(weights == 0, MASKED_LOGIT)
        attention = fits.softmax(dim=1) * (weights > 0)
        pooled = (attention[:, :, None] * paths).sum(dim=1)
        support = nn.functional.softplus(fits.logsumexp(dim=1, keepdim=True) + 8)
        logits = self.plausibility(torch.cat([text, pooled.to(text.dtype)], dim=1)) + self.prior[1] * support
        return torch.cat([logits, attention.to(logits.dtype)], dim=1)


class GraphQuestionAnswering(GraphTask, MultipleChoice, PacksExamples):
    """An example has `walks` and `weights`, for `options.paths` paths to each choice.

    A walk is three entities and two relations, with -1 for those that it lacks. A choice's output is its logit, and
    then the attention to each path.
    """

    Options = GraphQuestionOptions
    options: GraphQuestionOptions
    properties = TaskProperties(uses_pooler=False, exportable=False)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled)
        if not reading.choices:
            columns["choices"] = dataclasses.replace(columns["choices"], required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        if cells.get("choices") or any(role.startswith("choice ") for role in cells):
            return super().parse(cells, labelled)
        graph = self.knowledge
        pair = as_text(cells["pair"], "second text", required=False) if "pair" in cells else None
        record = Record(as_text(cells["text"], required=labelled), pair)
        paths = self._paths_from(record)
        ranked = sorted(paths, key=lambda end: -sum(path.weight for path in paths[end]))[: self.options.candidates]
        answer = None
        if labelled:
            wanted = graph.entity_called(as_text(cells["answer"], "answer").strip())
            if wanted is None:
                raise BadRow("there are no choices, and the answer is no entity of the graph")
            answer = ranked.index(wanted) if wanted in ranked else _MISSED
        return dataclasses.replace(record, answer=answer, extra=[graph.entities[each] for each in ranked] or [""])

    def _entities_in(self, text: str) -> list[int]:
        mentions = self.knowledge.mentions_in(text[-_LONGEST_QUESTION:], self.options.language)
        return [entity for mention in mentions for entity in mention.entities]

    def _paths_from(self, record: Record) -> dict[int, list[Path]]:
        return self.knowledge.paths_from(self._entities_in(f"{record.text} {record.pair or ''}"), self.options.hops)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        in_words = [dataclasses.replace(each, extra=list(map(self._in_words, each.extra))) for each in records]
        encoded = []
        for record, item in zip(records, super().encode(in_words), strict=True):
            by_end = self._paths_from(record)
            walks = np.full((len(record.extra), self.options.paths, 5), -1, dtype=np.int32)
            weights = np.zeros(walks.shape[:2], dtype=np.float32)
            for number, choice in enumerate(record.extra):
                named = self.knowledge.entity_called(choice)
                ends = dict.fromkeys(self._entities_in(choice) if named is None else [named])
                paths = sorted((path for end in ends for path in by_end.get(end, ())), key=lambda path: -path.weight)
                for place, path in enumerate(paths[: self.options.paths]):
                    walks[number, place, : len(path.entities)] = path.entities
                    walks[number, place, 3 : 3 + len(path.relations)] = path.relations
                    weights[number, place] = path.weight
            example = item.examples[0] | {"walks": walks.flatten(), "weights": weights.flatten()}
            caution = _OUT_OF_REACH if record.answer == _MISSED else None
            encoded.append(dataclasses.replace(item, record=record, examples=[example], caution=caution))
        return encoded

    def _in_words(self, choice: str) -> str:
        entity = self.knowledge.entity_numbers.get(choice)
        return choice if entity is None else self.knowledge.names_of(entity)[0]

    def pack(self, examples: list[Example]) -> list[Example]:
        return [example for example in examples if example["labels"][0] != _MISSED]

    def own_head(self, config: Any) -> nn.Module:
        return PathScorer(config.hidden_size, self.knowledge.vectors.shape[1], len(self.knowledge.relations))

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        walks = np.concatenate([example["walks"] for example in examples]).reshape(-1, self.options.paths, 5)
        weights = np.concatenate([example["weights"] for example in examples]).reshape(walks.shape[:2])
        paths = {"relations": walks[:, :, 3:], "entities": self.knowledge.vectors[walks[:, :, :3]], "weights": weights}
        return super().inputs(examples) | {name: torch.from_numpy(each.copy()) for name, each in paths.items()}

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        text = {name: inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs}
        pooled = mean_pooled(model(**text).last_hidden_state, inputs["attention_mask"])
        entities, weights = (inputs[name].to(model.dtype) for name in ("entities", "weights"))
        rows: torch.Tensor = model.own_head(pooled, inputs["relations"], entities, weights)
        return rows

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([super().forward_by_logits(model, inputs), self.forward(model, inputs)[:, 1:]], dim=1)

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """The supporting path is the one to the chosen answer that got most attention."""
        found = super().decode(item, outputs)
        best = found["label"] - self.options.count_from
        walks = item.examples[0]["walks"].reshape(-1, self.options.paths, 5)
        walk = walks[best, int(outputs[0][best, 1:].argmax())].tolist()
        entities, relations = (tuple(each for each in part if each >= 0) for part in (walk[:3], walk[3:]))
        if item.record.extra == [""]:
            return {"label": None, "choice": None, "scores": [], "choices": [], "path": []}
        return found | {"choices": item.record.extra, "path": self.knowledge.as_triples(Path(entities, relations, 0))}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        if item.record.answer == _MISSED:
            return list(ChoiceOutcome(0, float(np.log(len(self.knowledge.entities)))))  # the loss of a blind guess
        return super().judge(item, outputs)
