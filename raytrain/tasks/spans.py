"""Entities that may nest, overlap or share a span, in texts of any length.

Every run of up to `max_width` units is a candidate, and is asked of each type whether it is one. A long text is read in
windows. A candidate belongs to the window that owns its middle, and only what was found is kept of a window's scores.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from raytrain.data.records import Encoded, Example, Record
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch, pad
from raytrain.tasks.core.entities import EntityTask, UnitOptions
from raytrain.tasks.core.task import TaskProperties, label_config
from raytrain.tasks.core.units import Units, UnitText, runs_of, split_into_units, unit_spans
from raytrain.tasks.core.windows import windows

_SIZE = 128
"""The size of a candidate's vector, whatever the encoder's, since there are many candidates for each token."""
_PRIOR = -5.0
"""The logit that a fresh head gives. Few candidates are entities."""
_WIDTHS_TOLD_APART = 16
_MIN_WIDTH = 8
_MAX_WIDTH = 64
"""The bounds of a `max_width` that is left to the data."""
_MAX_FOUND_PER_UNIT = 4


class SpanOptions(UnitOptions):
    """Which runs of units are candidates, and when one is predicted."""

    max_width: int | None = Field(default=None, ge=1, le=512)
    """The most units in an entity. By default, those of the longest in train, from 8 to 64."""
    threshold: float = Field(default=0.5, gt=0, lt=1)
    overlap: float = Field(default=0.25, ge=0, le=0.75)
    """The share of a window that the next one repeats. An entity that is no longer than that always fits in one."""


@dataclass(frozen=True)
class Found:
    """The output for one window: the entities that were found in it, and its summed loss."""

    entities: list[tuple[int, int, int, float]]
    """The first and the last unit of each, its type and its probability."""
    loss: float


class SpanHead(nn.Module):
    """A candidate is known by its first and last units, their outer neighbours, the mean of its units and its width."""

    def __init__(self, hidden_size: int, types: int) -> None:
        super().__init__()
        self.roles = nn.Linear(hidden_size, 5 * _SIZE)
        self.widths = nn.Embedding(_WIDTHS_TOLD_APART, _SIZE)
        nn.init.zeros_(self.widths.weight)
        self.types = nn.Linear(_SIZE, max(types, 1))  # a job is checked before its types are known

    def forward(self, units: torch.Tensor, present: torch.Tensor, width: int) -> torch.Tensor:
        """Return logits by row, first unit, width less one, and type."""
        roles = self.roles(units).float() * present[:, :, None]
        first, last, before, after, inside = roles.chunk(5, dim=2)
        opening = first + functional.pad(before, (0, 0, 1, 0))[:, :-1]
        closing = last + functional.pad(after, (0, 0, 0, 1))[:, 1:]
        totals = inside.cumsum(dim=1)
        widths = torch.arange(width, device=units.device)

        def ahead(states: torch.Tensor) -> torch.Tensor:
            return functional.pad(states, (0, 0, 0, width - 1)).unfold(1, width, 1).transpose(2, 3)

        means = (ahead(totals) - (totals - inside)[:, :, None]) / (widths[:, None] + 1)
        vectors = means + ahead(closing) + opening[:, :, None] + self.widths(widths.clamp(max=_WIDTHS_TOLD_APART - 1))
        logits: torch.Tensor = self.types(vectors.relu().to(self.types.weight.dtype)).float() + _PRIOR
        return logits


class Spans(EntityTask):
    """Classifies every short run of units, so that entities may nest."""

    Options = SpanOptions
    options: SpanOptions
    head = "AutoModel"
    properties = TaskProperties(
        scoring="whole entities, exact span and type; those that nest or overlap each count", uses_pooler=False
    )

    @property
    def max_width(self) -> int:
        return self.options.max_width or _MAX_WIDTH

    def traits_in(self, record: Record) -> list[str]:
        traits = super().traits_in(record)
        if record.answer and not self.options.max_width:
            entities = [Record(record.text[start:end]) for start, end, _ in record.answer]
            for units in [self.options.units] if self.options.units else get_args(Units):
                longest = max(len(each.spans) for each in split_into_units(self.tokenizer, entities, units))
                # In its text, an entity may fall into other tokens than it does alone.
                traits.append(f"{units} wide {longest if units == 'words' else longest + 2}")
        return traits

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        task = super().with_traits(counts)
        widths = [int(trait.split()[-1]) for trait in counts if trait.startswith(f"{task.units} wide ")]
        width = task.options.max_width or min(max([_MIN_WIDTH, *widths]), _MAX_WIDTH)
        return dataclasses.replace(task, options=task.options.model_copy(update={"max_width": width}))

    def check(self, config: Any) -> None:
        super().check(config)
        hf.require_an_encoder(config)

    def head_config(self) -> dict[str, Any]:
        return label_config(self.labels)

    def own_head(self, config: Any) -> nn.Module:
        return SpanHead(config.hidden_size, len(self.labels))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        return list(map(self._encode, records, split_into_units(self.tokenizer, records, self.units)))

    def _encode(self, record: Record, text: UnitText) -> Encoded:
        """An example's `gold` has three numbers for each entity: its first unit, its width less one, and its type."""
        runs = {
            (a, b - 1, self._ids[kind]) for a, b, kind in runs_of(record.answer or [], text.spans) if kind in self._ids
        }
        gold = np.array(sorted(runs), dtype=np.int32).reshape(-1, 3)
        room = self.tokenizer.max_content_length()
        prefix = self.tokenizer.prefix_length
        lasts = np.append(text.firsts, len(text.ids))[1:] - 1
        filled = text.spans[:, 0] < text.spans[:, 1]
        examples = []
        for window in windows(len(text.ids), room, int(room * self.options.overlap)):
            first, after = np.searchsorted(text.firsts, [window.start, window.end])
            shift = prefix - window.start
            example = self.tokenizer.add_special_tokens(text.ids[window.start : window.end]) | {
                "firsts": (text.firsts[first:after] + shift).astype(np.int32),
                "lasts": (lasts[first:after].clip(max=window.end - 1) + shift).astype(np.int32),
                "filled": filled[first:after].astype(np.int8),
                "owns": np.array([window.owns_from + shift, window.owns_to + shift], dtype=np.int32),
                "units_before": np.array([first], dtype=np.int32),
            }
            own = gold[slice(*np.searchsorted(gold[:, 0], [first, after]))]
            own = np.column_stack([own[:, 0] - first, own[:, 1] - own[:, 0], own[:, 2]])
            own = own[own[:, 1] < self.max_width]
            if len(own):
                own = own[self._candidates(example)[own[:, 0], own[:, 1]]]
            examples.append(example | {"gold": own.flatten().astype(np.int32)})
        warning = self.warning_about_edges(record, text.spans)
        if sum(len(example["gold"]) for example in examples) < gold.size:
            warning = (
                f"have an entity that cannot be found, since it has over {self.max_width} {self.units} "
                "(options.max_width) or fits in no window (options.overlap, data.max_length)"
            )
        return Encoded(record, examples, len(text.ids) + self.tokenizer.max_length - room, caution=warning)

    def _candidates(self, example: Example) -> np.ndarray:
        """Return, by first unit and width less one, whether that run lies in the window and is owned by it."""
        firsts = example["firsts"]
        filled = example["filled"].astype(bool)
        start, end = example["owns"]
        lasts = np.arange(len(firsts))[:, None] + np.arange(self.max_width)
        within = lasts < len(firsts)
        lasts = lasts.clip(max=len(firsts) - 1)
        middles = (firsts[:, None] + firsts[lasts]) // 2
        return np.asarray(within & (start <= middles) & (middles < end) & filled[:, None] & filled[lasts])

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        # One unit of padding is added, as a window may have none.
        firsts, lasts = (pad([np.append(each[name], -1) for each in examples], -1) for name in ("firsts", "lasts"))
        shape = (*firsts.shape, min(self.max_width, firsts.shape[1]), len(self.labels))
        candidates = np.zeros(shape[:3], dtype=bool)
        gold = []
        for row, example in enumerate(examples):
            candidates[row, : len(example["firsts"])] = self._candidates(example)[:, : shape[2]]
            own = example["gold"].reshape(-1, 3).T
            gold.append(np.ravel_multi_index((np.full(own.shape[1], row), *own), shape))
        answers = {"firsts": firsts, "lasts": lasts, "candidates": torch.from_numpy(candidates)}
        answers["gold"] = torch.from_numpy(np.concatenate(gold))
        return Batch(self.inputs(examples), answers, sum(map(_targets, examples)))

    def _logits(self, model: Any, states: torch.Tensor, answers: Mapping[str, torch.Tensor]) -> torch.Tensor:
        first, last = (states.take_along_dim(answers[name].clamp(min=0)[:, :, None], 1) for name in ("firsts", "lasts"))
        logits: torch.Tensor = model.own_head(
            (first + last) / 2, answers["firsts"] >= 0, answers["candidates"].shape[2]
        )
        return logits

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return the encoder's states. The head needs each window's units besides."""
        states: torch.Tensor = model(**inputs).last_hidden_state
        return states

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        states = self.forward(model, batch.inputs)
        return _summed_loss(self._logits(model, states, batch.answers), batch.answers)

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Found]:
        """The head takes one window at a time, as its scores are far larger than the encoder's states."""
        states = self.forward(model, Batch(self.inputs(examples)).to(model.device).inputs)
        outputs = []
        for row, example in enumerate(examples):
            answers = self.collate([example], np.random.default_rng(0)).to(model.device).answers
            logits = self._logits(model, states[row, None], answers)
            probabilities = (logits[0].sigmoid() * answers["candidates"][0, :, :, None]).cpu().numpy()
            found = np.argwhere(probabilities >= self.options.threshold)
            best = np.argsort(-probabilities[*found.T], kind="stable")[: _MAX_FOUND_PER_UNIT * len(example["firsts"])]
            before = int(example["units_before"][0])
            entities = [
                (before + first, before + first + width, kind, float(probabilities[first, width, kind]))
                for first, width, kind in found[best].tolist()
            ]
            outputs.append(Found(entities, float(_summed_loss(logits, answers))))
        return outputs

    def decode(self, item: Encoded, outputs: Sequence[Found]) -> dict[str, Any]:
        """Entities come in the order of their starts, an outer one before those in it."""
        text = item.record.text
        starts, ends = unit_spans(self.tokenizer, item.record, self.units).T.tolist()
        found = [(starts[a], ends[b], kind, score) for output in outputs for a, b, kind, score in output.entities]
        return {
            "entities": [
                {"label": self.labels[kind], "start": start, "end": end, "text": text[start:end], "score": score}
                for start, end, kind, score in sorted(found, key=lambda each: (each[0], -each[1], each[2]))
            ]
        }

    def summed_loss(self, item: Encoded, outputs: Sequence[Found]) -> tuple[float, int]:
        return sum(output.loss for output in outputs), sum(map(_targets, item.examples))


def _targets(example: Example) -> int:
    """Count the units that a window owns."""
    start, end = np.searchsorted(example["firsts"], example["owns"])
    return int(end - start)


def _summed_loss(logits: torch.Tensor, answers: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the binary cross-entropy over every candidate and type, without a dense tensor of labels."""
    as_if_none = (functional.softplus(logits).sum(dim=3) * answers["candidates"]).sum()
    return as_if_none - logits.flatten()[answers["gold"]].sum()
