"""Translation without parallel text: the model translates a text, and learns to get the text back from that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import field_validator

from raytrain.config.data import ReadOptions
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.language_tags import Language, is_plain_text, language_columns, language_of, tag
from raytrain.tasks.seq2seq import Seq2SeqOptions, Translation


class BackTranslationOptions(Seq2SeqOptions):
    """The two languages to translate between. There is no template, since a tag leads each text."""

    languages: tuple[Language, Language] = ("en", "de")
    template: Literal["{text}"] = "{text}"

    @field_validator("languages")
    @classmethod
    def _two(cls, value: tuple[str, str]) -> tuple[str, str]:
        if value[0] == value[1]:
            raise ValueError("name two different languages")
        return value


class BackTranslation(Translation):
    """Learns to translate from texts in two languages. A record's `extra` is its language.

    If a record has no references, the model translates its text, then learns to recover the text from that translation.
    Such an example has in `back` the tag that asks for its own language again.
    """

    Options = BackTranslationOptions
    options: BackTranslationOptions
    properties = dataclasses.replace(
        Translation.properties,
        scoring=f"{Translation.properties.scoring}; a text that has none is translated there and back, and is its own",
        generates_in_training=True,
        why_no_student="The back_translation task cannot be distilled.",
    )

    def default_format(self, suffix: str) -> str | None:
        return "text" if is_plain_text(suffix, self.options.languages) else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled) | language_columns(reading)
        if labelled:
            columns["answer"] = dataclasses.replace(columns["answer"], required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        language = language_of(cells, self.options.languages, labelled)
        record = Record(as_text(cells["text"], required=labelled), None, [] if labelled else None, language)
        return self.with_references(record, cells["answer"]) if labelled and cells["answer"] else record

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        languages = self.options.languages
        tagged = []
        tags = dict(zip(languages, self.tokenizer.encode([*map(tag, languages)]), strict=True))
        for record in records:
            other = languages[0] if record.extra == languages[1] else languages[1]
            tagged.append(Record(f"{tag(other)} {record.text}", answer=self._with_itself_as_reference(record).answer))
        backs = [tags[record.extra] if record.answer == [] else np.zeros(0, np.int32) for record in records]
        return [
            dataclasses.replace(item, record=record, examples=[item.examples[0] | {"back": back}])
            for item, record, back in zip(super().encode(tagged), records, backs, strict=True)
        ]

    def target(self, prompt: str, text: str) -> np.ndarray:
        """Return the target as MASS learns it, with no special token before the first word."""
        ((ids, _),) = self.tokenizer.encode_truncated([f" {text}"], self.options.max_new_tokens)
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
        inputs = Batch(self.inputs(self._back_translated(model, examples))).to(model.device).inputs
        return super().loss(model, Batch(batch.inputs | inputs, batch.answers))

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        return super().infer(model, self._back_translated(model, examples))

    def judge(self, item: Encoded, outputs: Sequence[Generated]) -> Any:
        return super().judge(dataclasses.replace(item, record=self._with_itself_as_reference(item.record)), outputs)

    def _with_itself_as_reference(self, record: Record) -> Record:
        return dataclasses.replace(record, answer=[record.text]) if record.answer == [] else record

    def _back_translated(self, model: Any, examples: Sequence[Example]) -> list[Example]:
        """Replace the input of each example with a `back` tag by the model's greedy translation, with no dropout."""
        monolingual = [example for example in examples if len(example["back"])]
        if not monolingual:
            return list(examples)
        most = min(self.options.max_new_tokens, 2 * max(len(example["input_ids"]) for example in monolingual))
        greedy = self.with_parameters(self.Parameters(num_beams=1, max_new_tokens=most))
        was_training = model.training
        try:
            groups = within_budget(model.eval(), monolingual, 1, most)
            generated = [each for group in groups for each in greedy.generate(model, group)]
        finally:
            model.train(was_training)
        translations = iter(self.tokenizer.encode([f" {each.text}" for each in generated]))
        replaced = []
        for example in examples:
            if len(example["back"]):
                ids = np.append(example["back"], next(translations))[: self.prompt_room]
                example = example | self.tokenizer.add_special_tokens(ids)
            replaced.append(example)
        return replaced
