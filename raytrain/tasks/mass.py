"""MASS (Song et al., 2019): one span is masked in place, and the decoder predicts it without seeing the rest."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.data.languages import Language, is_plain_text, language_columns, language_of, tag
from raytrain.data.records import Column, CorpusEncoding, Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.language_embeddings import LanguageEmbeddings, adding_languages
from raytrain.tasks.core.masking import Masker, round_at_random
from raytrain.tasks.denoising import Denoising, DenoisingOptions


class MassOptions(DenoisingOptions):
    """The share of a block that the span takes, and the languages of a model that is to translate."""

    mask_rate: float = Field(default=0.5, gt=0, le=1)
    languages: tuple[Language, ...] = ()
    language_embeddings: bool = False


class Mass(LanguageEmbeddings, Denoising):
    """Restores one masked span.

    With `options.languages` it trains on records rather than on a corpus, each behind the tag of its language. A
    record's `extra` is then that language.
    """

    Options = MassOptions
    options: MassOptions

    def check(self, config: Any) -> None:
        super().check(config)
        hf.require_a_mask(self.tokenizer)
        if not self.options.languages and getattr(self.options, "language_embeddings", False):
            raise InputError("options.language_embeddings needs options.languages.")

    def default_format(self, suffix: str) -> str | None:
        return "text" if is_plain_text(suffix, self.options.languages) else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled)
        return columns | language_columns(reading) if self.options.languages else columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        language = language_of(cells, self.options.languages, labelled) if self.options.languages else None
        return dataclasses.replace(super().parse(cells, labelled), extra=language)

    def corpus_encoding(self) -> CorpusEncoding | None:
        return None if self.options.languages else super().corpus_encoding()

    @property
    def block_length(self) -> int:
        return self.tokenizer.max_content_length() - max(map(len, self._tags.values()), default=0)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        if not self._tags:
            return super().encode(records)
        spaced = super().encode([Record(f" {record.text}") for record in records])
        encoded = []
        for item, record in zip(spaced, records, strict=True):
            own = record.extra or self.options.languages[0]
            examples = [self.with_languages(each | {"tag": self._tags[own]}, own, own) for each in item.examples]
            encoded.append(dataclasses.replace(item, record=record, examples=examples))
        return encoded

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        with adding_languages(model, batch.inputs) as inputs:
            return super().logits(model, Batch(inputs, batch.answers))

    def corrupt(self, example: Example, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One span in five opens the text, and one in five closes it. The target of the latter has the end token."""
        ids = example["input_ids"]
        length = min(max(round_at_random(len(ids) * self.options.mask_rate, rng), 1), len(ids))
        last = len(ids) - length
        draw = rng.random()
        if draw < 0.2:
            start = 0
        elif draw < 0.4:
            start = last
        else:
            start = int(rng.integers(last + 1))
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
