"""MASS (Song et al., 2019): one span is masked in place, and the decoder writes it without seeing the rest."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.data.records import Column, CorpusEncoding, Encoded, Example, Record
from raytrain.models import hf
from raytrain.tasks.core.language_tags import Language, is_plain_text, language_columns, language_of, tag
from raytrain.tasks.core.masking import Masker, rounded
from raytrain.tasks.denoising import Denoising, DenoisingOptions


class MassOptions(DenoisingOptions):
    mask_rate: float = Field(default=0.5, gt=0, le=1)
    languages: tuple[Language, ...] = ()


class Mass(Denoising):
    """With languages, it trains on each record by itself, behind its tag. A record's `extra` is then its language."""

    Options = MassOptions

    def check(self, config: Any) -> None:
        hf.require_a_mask(self.tokenizer)

    def default_format(self, suffix: str) -> str | None:
        return "text" if is_plain_text(suffix, self.options.languages) else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return super().columns(reading, labelled) | (language_columns(reading) if self.options.languages else {})

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        language = language_of(cells, self.options.languages, labelled) if self.options.languages else None
        return dataclasses.replace(super().parse(cells, labelled), extra=language)

    @property
    def spelling(self) -> CorpusEncoding | None:
        return None if self.options.languages else super().spelling

    @property
    def room(self) -> int:
        return self.tokenizer.max_content_length() - max(map(len, self._tags.values()), default=0)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        if not self._tags:
            return super().encode(records)
        tags = [self._tags[record.extra or self.options.languages[0]] for record in records]
        spaced = super().encode([Record(f" {record.text}") for record in records])
        return [
            dataclasses.replace(item, record=record, examples=[each | {"tag": own} for each in item.examples])
            for item, record, own in zip(spaced, records, tags, strict=True)
        ]

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The span opens the text in one case of five, and closes it in one. The decoder then writes the end too."""
        ids = example["input_ids"]
        length = min(max(rounded(len(ids) * self.options.mask_rate, rng), 1), len(ids))
        last, draw = len(ids) - length, rng.random()
        start = 0 if draw < 0.2 else last if draw < 0.4 else int(rng.integers(last + 1))
        span = np.arange(start, start + length)
        chosen = span[self.tokenizer.is_ordinary[ids[span]]]
        source = self._masker.hide(ids, chosen, rng.random(len(chosen)), rng)
        target = np.append(ids[span], self.tokenizer.end_id) if start == last else ids[span]
        return np.append(example.get("tag", ids[:0]), source), target

    @functools.cached_property
    def _tags(self) -> dict[str, np.ndarray]:
        return dict(
            zip(self.options.languages, self.tokenizer.encode([*map(tag, self.options.languages)]), strict=True)
        )

    @functools.cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer, self.options.mask_rate)
