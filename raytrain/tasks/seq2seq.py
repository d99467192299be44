"""Summarization and translation, with an encoder-decoder such as T5 or BART, or an encoder and a fresh decoder."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from pydantic import Field, PositiveInt

from raytrain.config.section import Section
from raytrain.data.records import Encoded, Example, Record
from raytrain.data.sentences import sentence_spans
from raytrain.errors import InputError
from raytrain.metrics import text as text_metrics
from raytrain.models import hf
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.generation import Generated, Generation
from raytrain.tasks.core.generation_options import MAX_NEW_TOKENS, GenerationOptions

_BLEU_SCORING = "corpus BLEU by sacreBLEU, against all references"


class Seq2SeqOptions(GenerationOptions):
    """The options of generation, with a beam search by default."""

    num_beams: int = Field(default=4, ge=1, le=16)
    decoder_layers: PositiveInt | None = None
    """The depth of a fresh decoder. By default it has as many layers as the encoder."""
    sentence_markers: bool = False
    """Whether each sentence has its own special tokens and segment, as in BERTSUM."""


class SequenceToSequence(Generation, CustomArchitecture):
    """Generates any text from another, with an encoder and a decoder."""

    Options: ClassVar[type[Section]] = Seq2SeqOptions
    options: Seq2SeqOptions
    head = "AutoModelForSeq2SeqLM"
    metrics: ClassVar[tuple[str, ...]] = (*text_metrics.ROUGE, "bleu", "exact_match", "loss")
    properties = dataclasses.replace(Generation.properties, scoring=f"{text_metrics.ROUGE_SCORING}; {_BLEU_SCORING}")
    text_names = ("text", "source", "document", "article", "input")
    answer_names = ("target", "summary", "references", "output", "label")

    @classmethod
    def architecture(cls, config: Any, options: Seq2SeqOptions, tokenizer: Any) -> Any:
        return with_a_decoder(config, options.decoder_layers, tokenizer)

    def check(self, config: Any) -> None:
        limit = _decoder_limit(config)
        has_a_template = self.options.template != "{text}" or getattr(self.options, "templates", None)
        if self._marks_sentences and (config.model_type != "encoder-decoder" or has_a_template):
            raise InputError("options.sentence_markers is for an encoder such as BERT, with no template.")
        if self.options.max_new_tokens >= limit:
            raise InputError(f"options.max_new_tokens must be under {limit}, which is what this decoder reads.")

    @property
    def prompt_room(self) -> int:
        return self.tokenizer.max_content_length()

    @property
    def _marks_sentences(self) -> bool:
        return getattr(self.options, "sentence_markers", False)  # a user's subclass may have options of another class

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        if self._marks_sentences and self.options.shots:
            raise InputError("A model with options.sentence_markers takes no shots.")
        encoded = super().encode(records)
        return list(map(self._with_sentence_markers, encoded)) if self._marks_sentences else encoded

    def _with_sentence_markers(self, item: Encoded) -> Encoded:
        """Frame the text as `extractive_summarization` does, so that its encoder can be started from."""
        most = self.tokenizer.max_length
        text, _ = self.tokenizer.drop_middle(item.record.text, most)
        sentences = [text[start:end] for start, end in sentence_spans(text, self.data_rules)] or [""]
        framed = [self.tokenizer.add_special_tokens(ids)["input_ids"] for ids in self.tokenizer.encode(sentences)]
        ids = np.concatenate(framed)
        marked = {"input_ids": np.append(ids[:-1][: most - 1], ids[-1])}
        if self.tokenizer.has_segments:
            marked["token_type_ids"] = np.repeat(np.arange(len(framed)) % 2, [*map(len, framed)]).astype(np.int8)[:most]
        tokens = max(item.tokens, len(ids))
        return dataclasses.replace(item, examples=[item.examples[0] | marked], tokens=tokens, truncated=tokens > most)

    def target(self, prompt: str, text: str) -> np.ndarray:
        most = self.options.max_new_tokens
        end = self.tokenizer.end_id
        ((ids, _),) = self.tokenizer.encode_truncated([text], most)
        framed = self.tokenizer.add_special_tokens(ids)["input_ids"]
        if self.data_rules > 1 and framed[-1] != end:  # not every tokenizer closes a text
            framed = np.append(framed, np.int32(end))
        return framed[:most]

    def longest_row(self, config: Any) -> int:
        return _decoder_limit(config)

    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        return decoder_batch(self.inputs(examples), targets, self.tokenizer.pad_id)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return super().logits(model, with_start_token(model, batch))

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        most = min(self.decoding.max_new_tokens, _decoder_limit(model.config) - 1)
        rows = self.generate_ids(model, Batch(self.inputs(examples)).to(model.device).inputs, most, start=1)
        # BART is forced to give an end token where the room runs out.
        room = most if model.generation_config.forced_eos_token_id is None else most - 1
        return [
            Generated(self.tokenizer.text(ids).strip(), len(ids) + int(ended), len(ids) < room) for ids, ended in rows
        ]


class Summarization(SequenceToSequence):
    """Generates a summary, which is scored by ROUGE."""

    metrics = (*text_metrics.ROUGE, "loss")
    properties = dataclasses.replace(Generation.properties, scoring=text_metrics.ROUGE_SCORING)
    reply_key = "summary_text"
    writes_prose = True


class Translation(SequenceToSequence):
    """Generates a translation, which is scored by BLEU."""

    metrics = ("bleu", "loss")
    properties = dataclasses.replace(Generation.properties, scoring=_BLEU_SCORING)
    reply_key = "translation_text"
    writes_prose = True


def decoder_batch(inputs: dict[str, torch.Tensor], targets: Sequence[np.ndarray], pad_id: int) -> Batch:
    """Make a batch whose decoder reads each target one token late. `with_start_token` fills in the first."""
    labels = pad(targets, IGNORE)
    known = labels != IGNORE
    answers = {"labels": labels[known], "positions": known.flatten().nonzero()[:, 0], "counts": known.sum(dim=1)}
    return Batch(inputs | {"decoder_input_ids": pad(targets, pad_id).roll(1, dims=1)}, answers, int(known.sum()))


def with_start_token(model: Any, batch: Batch) -> Batch:
    """Return the batch with the model's own start token as the first that its decoder reads."""
    read = batch.inputs["decoder_input_ids"].clone()
    read[:, 0] = model.config.decoder_start_token_id
    return Batch(batch.inputs | {"decoder_input_ids": read}, batch.answers)


def with_a_decoder(config: Any, layers: int | None, tokenizer: Any) -> Any:
    """Return the config of an encoder-decoder. An encoder alone gets a fresh decoder."""
    if hasattr(tokenizer, "src_lang"):
        raise InputError(f"A {config.model_type} model needs language codes, which raytrain does not give it.")
    if hf.has_decoder(config):
        if layers:
            raise InputError("options.decoder_layers is for a model that has no decoder, and this one has.")
        return with_decoder_start(config, tokenizer.pad_token_id)
    if not hf.is_encoder(config):
        raise InputError(f"A {config.model_type} model has no encoder. Use task: completion, or one such as T5.")
    decoder = transformers.BertConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=4 * config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_hidden_layers=layers or config.num_hidden_layers,
        max_position_embeddings=MAX_NEW_TOKENS + 1,
        pad_token_id=tokenizer.pad_token_id,
    )
    whole = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config, decoder)
    whole.update({"vocab_size": config.vocab_size, "pad_token_id": tokenizer.pad_token_id})
    whole.update({"eos_token_id": tokenizer.sep_token_id, "decoder_start_token_id": tokenizer.cls_token_id})
    return whole


def with_decoder_start(config: Any, token: int) -> Any:
    """Give a config a start token for its decoder. One that was made from a model type alone has none."""
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = token
    return config


def _decoder_limit(config: Any) -> int:
    return int(getattr(getattr(config, "decoder", config), "max_position_embeddings", MAX_NEW_TOKENS + 1))
