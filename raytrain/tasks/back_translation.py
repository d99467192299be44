"""Translation without parallel text: the model translates a text, and learns to get the text back from that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from raytrain.config.data import ReadOptions
from raytrain.data.languages import TwoLanguages, is_plain_text, language_columns, language_of, tag
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.language_embeddings import LanguageEmbeddings, adding_languages
from raytrain.tasks.seq2seq import Seq2SeqOptions, Translation


class BackTranslationOptions(Seq2SeqOptions):
    """The two languages to translate between. There is no template, since a tag leads each text."""

    languages: TwoLanguages = ("en", "de")
    language_embeddings: bool = False
    template: Literal["{text}"] = "{text}"


class BackTranslation(LanguageEmbeddings, Translation):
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
        tags = dict(zip(languages, self.tokenizer.encode([*map(tag, languages)]), strict=True))
        others = [languages[0] if record.extra == languages[1] else languages[1] for record in records]
        tagged = [
            Record(f"{tag(other)} {record.text}", answer=self._with_itself_as_reference(record).answer)
            for record, other in zip(records, others, strict=True)
        ]
        encoded = []
        for item, record, other in zip(super().encode(tagged), records, others, strict=True):
            back = tags[record.extra] if record.answer == [] else np.zeros(0, np.int32)
            example = self.with_languages(item.examples[0] | {"back": back}, record.extra or languages[0], other)
            encoded.append(dataclasses.replace(item, record=record, examples=[example]))
        return encoded

    def target(self, prompt: str, text: str) -> np.ndarray:
        """Return the target as MASS learns it, with no special token before the first word."""
        ((ids, _),) = self.tokenizer.encode_truncated([f" {text}"], self.options.max_new_tokens)
        return np.append(ids, np.int32(self.tokenizer.end_id))[: self.options.max_new_tokens]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = super().collate(examples, rng)
        if not any(len(example["back"]) for example in examples):
            return batch
        backs = pad([np.append(example["back"], IGNORE) for example in examples], IGNORE)
        return Batch(batch.inputs, batch.answers | {"back": backs}, batch.targets)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        with adding_languages(model, batch.inputs) as inputs:
            return super().logits(model, Batch(inputs, batch.answers))

    def generate_ids(
        self, model: Any, inputs: Mapping[str, torch.Tensor], most: int, start: int
    ) -> list[tuple[list[int], bool]]:
        with adding_languages(model, inputs) as rest:
            return super().generate_ids(model, rest, most, start)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        if "back" not in batch.answers:
            return super().loss(model, batch)
        rows = {name: each.cpu().numpy() for name, each in (batch.inputs | batch.answers).items()}
        examples = []
        for row, (ids, back) in enumerate(zip(rows["input_ids"], rows["back"], strict=True)):
            example = {"input_ids": ids[rows["attention_mask"][row] > 0], "back": back[back != IGNORE]}
            examples.append(example | {"languages": rows["languages"][row]} if "languages" in rows else example)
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
        greedy = self.with_parameters(self.Parameters.model_validate({"num_beams": 1, "max_new_tokens": most}))
        was_training = model.training
        try:
            groups = within_budget(model.eval(), monolingual, 1, most)
            generated = [each for group in groups for each in greedy.generate(model, group)]
        finally:
            model.train(was_training)
        translations = iter(self.tokenizer.encode([f" {each.text}" for each in generated]))
        return [self.turned_back(each, next(translations)) if len(each["back"]) else each for each in examples]

    def turned_back(self, example: Example, translation: np.ndarray) -> Example:
        """Return the example that asks for a text's own language again, given the tokens of its translation."""
        ids = np.append(example["back"], translation)[: self.prompt_room]
        turned = example | self.tokenizer.add_special_tokens(ids) | {"back": ids[:0]}
        return turned | {"languages": example["languages"][::-1]} if "languages" in example else turned
