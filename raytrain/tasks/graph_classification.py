"""One label for a text or a pair, by an encoder that is told what a graph knows of the entities that it mentions."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.models.fusion import Entities, Ernie, KnowBert
from raytrain.models.pooling import mean_pooled
from raytrain.tasks.classification import Classification, ClassificationOptions
from raytrain.tasks.core.batch import pad
from raytrain.tasks.core.graph_task import GraphOptions, GraphTask
from raytrain.tasks.core.sequence import truncate
from raytrain.tasks.core.task import TaskProperties

_CANDIDATES = 4
_CHARACTERS_IN_A_TOKEN = 40
"""A text is cut to this many times `data.max_length` before it is searched."""
_NO_MENTION = "mention no entity of the graph"

TokenMention = tuple[int, int, list[int]]
"""The first token of a mention, the token after it, and its candidates."""


class FusionOptions(ClassificationOptions, GraphOptions):
    """How the graph gets into the encoder."""

    long_texts: Literal["cut"] = "cut"
    fusion: Literal["ernie", "knowbert", "kbert"] = "knowbert"
    triples: int = Field(default=2, ge=1, le=32)
    """How many triples K-BERT inserts after a mention."""


class GraphClassification(GraphTask, Classification):
    """An example has `mentions`, with a row for each: its first token, the token after it, and its candidates.

    For K-BERT it has instead, for each token, its `position_ids`, the number of the inserted triple that it is in as
    its `branch`, and that of the mention which it is in, or hangs from, as its `anchor`.
    """

    Options = FusionOptions
    options: FusionOptions
    properties = TaskProperties(uses_pooler=False, exportable=False, one_state_per_token=False)

    def check(self, config: Any) -> None:
        super().check(config)
        if self.options.fusion != "kbert" and not self.knowledge.encoded_vectors:
            raise InputError(
                f"options.fusion: {self.options.fusion} needs a vector for each entity. Train a model for "
                "link_prediction on the triples and name it in data.graph, or use kbert."
            )
        if self.options.fusion == "kbert":
            takes_positions = "position_ids" in inspect.signature(hf.meta_model(self.head, config).forward).parameters
            if not (takes_positions and hf.is_encoder(config)):
                raise InputError(f"K-BERT needs an encoder that takes positions, and {config.model_type} is none.")

    def own_head(self, config: Any) -> torch.nn.Module:
        head = torch.nn.ModuleDict({"dropout": torch.nn.Dropout(getattr(config, "hidden_dropout_prob", 0.1))})
        if self.options.fusion != "kbert":
            layers = Ernie if self.options.fusion == "ernie" else KnowBert
            head["fusion"] = layers(config.hidden_size, self.knowledge.vectors.shape[1])
        head["classifier"] = torch.nn.Linear(config.hidden_size, max(len(self.labels), 1))
        return head

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        encoded = []
        for record in records:
            example, mentions, tokens = self._with_mentions(record)
            if self.options.fusion == "kbert":
                example = self._with_triples(example, mentions)
            else:
                rows = [
                    [start, end, *(entities + [-1] * _CANDIDATES)[:_CANDIDATES]] for start, end, entities in mentions
                ]
                example["mentions"] = np.array(rows, dtype=np.int32).flatten()
            item = Encoded(
                record, [example], tokens, tokens > self.tokenizer.max_length, None if mentions else _NO_MENTION
            )
            encoded.append(item if record.answer is None else self._with_its_answer(item))
        return encoded

    def _with_mentions(self, record: Record) -> tuple[Example, list[TokenMention], int]:
        """Return a record's example, the mentions that are left whole in it, and its length before it was cut."""
        most = _CHARACTERS_IN_A_TOKEN * self.tokenizer.max_length
        texts = [text[:most] for text in (record.text, record.pair) if text is not None]
        tokenized = self.tokenizer.encode_with_offsets(texts)
        room = self.tokenizer.max_content_length(pair=len(texts) == 2)
        kept = truncate([ids for ids, _ in tokenized], room)
        owners = self.tokenizer.add_special_tokens(*(np.full(len(ids), -1 - n) for n, ids in enumerate(kept)))
        mentions = []
        for number, (text, (_, spans)) in enumerate(zip(texts, tokenized, strict=True)):
            places = np.flatnonzero(owners["input_ids"] == -1 - number)
            for start, end, entities in self.knowledge.mentions_in(text, self.options.language):
                first, after = np.searchsorted(spans[:, 1], start, side="right"), np.searchsorted(spans[:, 0], end)
                if first < after <= len(places):
                    mentions.append((int(places[first]), int(places[after - 1]) + 1, entities))
        tokens = sum(len(ids) for ids, _ in tokenized) + self.tokenizer.max_length - room
        return self.tokenizer.add_special_tokens(*kept), mentions, tokens

    def _with_triples(self, example: Example, mentions: Sequence[TokenMention]) -> Example:
        """Add K-BERT's triples (Liu et al., 2020) while there is room. They go last, since only positions count."""
        length = len(example["input_ids"])
        parts = [example | {"position_ids": np.arange(length), "branch": np.zeros(length), "anchor": np.zeros(length)}]
        entities = [own[0] for _, _, own in mentions]
        for anchor, (start, end, own) in enumerate(mentions, 1):
            parts[0]["anchor"][start:end] = anchor
            for ids in self.tokenizer.encode(self._facts_about(own[0], entities)):
                if length + len(ids) <= self.tokenizer.max_length:
                    length += len(ids)
                    constants = {"branch": len(parts), "anchor": anchor}
                    if "token_type_ids" in example:
                        constants["token_type_ids"] = int(example["token_type_ids"][start])
                    added = {"input_ids": ids, "position_ids": end + np.arange(len(ids))}
                    parts.append(added | {name: np.full(len(ids), value) for name, value in constants.items()})
        return {name: np.concatenate([part[name] for part in parts]).astype(np.int32) for name in parts[0]}

    def _facts_about(self, entity: int, mentioned: Sequence[int]) -> list[str]:
        """Return a relation and a tail as words. Tails that have more to do with the text's other entities go first."""
        graph = self.knowledge
        near = [{other, *(end for _, end in graph.edges[other])} for other in set(mentioned) - {entity}]
        outgoing = [(relation, tail) for relation, tail in graph.edges[entity] if relation < len(graph.relations)]
        best = sorted(outgoing, key=lambda edge: -sum(edge[1] in each for each in near))[: self.options.triples]
        return [f" {graph.relations[relation].replace('_', ' ')} {graph.names_of(tail)[0]}" for relation, tail in best]

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = super().inputs(examples)
        if self.options.fusion == "kbert":
            return inputs | {
                name: pad([each[name] for each in examples], 0) for name in ("position_ids", "branch", "anchor")
            }
        width = 2 + _CANDIDATES
        rows = pad([np.append(each["mentions"], [-1] * width) for each in examples], -1).view(len(examples), -1, width)
        candidates = rows[:, :, 2:].numpy()
        degrees = np.vectorize(lambda entity: 0.0 if entity < 0 else float(len(self.knowledge.edges[entity])))(
            candidates
        )
        places = torch.arange(inputs["input_ids"].shape[1])
        entities = Entities(
            vectors=torch.from_numpy(self.knowledge.vectors[candidates]),
            priors=torch.from_numpy(degrees / degrees.sum(axis=2, keepdims=True).clip(min=1)).float(),
            spans=((rows[:, :, :1] <= places) & (places < rows[:, :, 1:2])).float(),
        )
        return inputs | entities._asdict()

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        head = model.own_head
        mask = inputs["attention_mask"]
        text = {name: inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs}
        if self.options.fusion == "kbert":
            states = model(**text | _as_kbert_sees(model, inputs)).last_hidden_state
            mask = mask * (inputs["branch"] == 0)
        else:
            states = model(**text).last_hidden_state
            states = head.fusion(states, mask, Entities(*(inputs[name].to(states.dtype) for name in Entities._fields)))
        logits: torch.Tensor = head.classifier(head.dropout(mean_pooled(states, mask)))
        return logits


def _as_kbert_sees(model: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A triple's tokens see one another and their mention. Of the text, only that mention sees them."""
    branch, anchor = inputs["branch"], inputs["anchor"]
    in_text = branch == 0
    same_anchor = (anchor[:, :, None] == anchor[:, None]) & (in_text[:, :, None] | in_text[:, None])
    visible = ((branch[:, :, None] == branch[:, None]) | same_anchor) & inputs["attention_mask"][:, None].bool()
    mask = torch.zeros_like(visible, dtype=model.dtype).masked_fill(~visible, torch.finfo(model.dtype).min)
    limit = hf.length_limit(model)
    first_position = model.config.max_position_embeddings - limit if limit else 0
    return {"attention_mask": mask[:, None], "position_ids": inputs["position_ids"] + first_position}
