"""Translation without parallel text: the model translates a text, and learns to get the text back from that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import field_validator

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.distillation import Distillation
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.language_tags import Language, is_plain_text, language_columns, language_of, tag
from raytrain.tasks.seq2seq import Seq2SeqOptions, Translation


class BackTranslationOptions(Seq2SeqOptions):
    languages: tuple[Language, Language] = ("en", "de")
    template: Literal["{text}"] = "{text}"

    @field_validator("languages")
    @classmethod
    def _two(cls, value: tuple[str, str]) -> tuple[str, str]:
        if value[0] == value[1]:
            raise ValueError("name two different languages")
        return value


class BackTranslation(Translation):
    """A record's `extra` is its language. If it has no references, it is its own, after a trip through the other.

    Such an example has in `back` the tag that asks for its own language again.
    """

    Options = BackTranslationOptions
    generates_to_learn = True
    scoring = f"{Translation.scoring}; a text that has none is translated there and back, and is its own"

    def default_format(self, suffix: str) -> str | None:
        return "text" if is_plain_text(suffix, self.options.languages) else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled) | language_columns(reading)
        return columns | ({"answer": dataclasses.replace(columns["answer"], required=False)} if labelled else {})

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        language = language_of(cells, self.options.languages, labelled)
        record = Record(as_text(cells["text"], required=labelled), None, [] if labelled else None, language)
        return self.with_references(record, cells["answer"]) if labelled and cells["answer"] else record

    def distillation(self, settings: Distill) -> Distillation:
        raise InputError("The back_translation task cannot be distilled.")

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        languages, asked = self.options.languages, []
        tags = dict(zip(languages, self.tokenizer.encode([*map(tag, languages)]), strict=True))
        for record in records:
            other = languages[record.extra != languages[1]]
            asked.append(Record(f"{tag(other)} {record.text}", answer=self._as_its_own(record).answer))
        backs = [tags[record.extra] if record.answer == [] else np.zeros(0, np.int32) for record in records]
        return [
            dataclasses.replace(item, record=record, examples=[item.examples[0] | {"back": back}])
            for item, record, back in zip(super().encode(asked), records, backs, strict=True)
        ]

    def target(self, prompt: str, text: str) -> np.ndarray:
        """As MASS writes it: with nothing before the first word."""
        ((ids, _),) = self.tokenizer.first_ids([f" {text}"], self.options.max_new_tokens)
        return np.append(ids, np.int32(self.tokenizer.end_id))[: self.options.max_new_tokens]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = super().collate(examples, rng)
        backs = pad([np.append(example["back"], IGNORE) for example in examples], IGNORE)
        return Batch(batch.inputs, batch.answers | {"back": backs}, batch.targets)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        rows = (
            each.cpu().numpy()
            for each in (batch.inputs["input_ids"], batch.inputs["attention_mask"], batch.answers["back"])
        )
        examples = [
            {"input_ids": ids[mask > 0], "back": back[back != IGNORE]} for ids, mask, back in zip(*rows, strict=True)
        ]
        inputs = Batch(self.inputs(self._turned(model, examples))).to(model.device).inputs
        return super().loss(model, Batch(batch.inputs | inputs, batch.answers))

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        return super().infer(model, self._turned(model, examples))

    def judge(self, item: Encoded, outputs: Sequence[Generated]) -> Any:
        return super().judge(dataclasses.replace(item, record=self._as_its_own(item.record)), outputs)

    def _as_its_own(self, record: Record) -> Record:
        return dataclasses.replace(record, answer=[record.text]) if record.answer == [] else record

    def _turned(self, model: Any, examples: Sequence[Example]) -> list[Example]:
        """Those that are to come back now read the model's own greedy translation, which is made with no dropout."""
        if not (going := [example for example in examples if len(example["back"])]):
            return list(examples)
        most = min(self.options.max_new_tokens, 2 * max(len(example["input_ids"]) for example in going))
        greedy, learning = self.with_parameters(self.Parameters(num_beams=1, max_new_tokens=most)), model.training
        try:
            groups = within_budget(model.eval(), going, 1, most)
            written = [each for group in groups for each in greedy.write(model, group)]
        finally:
            model.train(learning)
        there = iter(self.tokenizer.encode([f" {each.text}" for each in written]))
        return [
            each | self.tokenizer.add_special_tokens(np.append(each["back"], next(there))[: self.prompt_room])
            if len(each["back"])
            else each
            for each in examples
        ]
